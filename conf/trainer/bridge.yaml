# This is Megatron-Bridge with NVIDIA's performance recipes, as in its published runs. The layouts for bridge.sh are
# ranked with megatron.yaml instead.
like: nemo
name: Megatron-Bridge
frameworks: [megatron-bridge]
usual:
  {mbs: 1, zero_stage: 1, etp: 1, precision: fp8, routing: balanced, act_ckpt: as_needed, tp_overlap: true, dp_overlap: true}
pointwise_speed: 0.667  # fitted on recent from 0.8
tp_overlap: 0.15  # this and dp_overlap are Megatron-LM's values, for layouts that have the overlap switched off
dp_overlap: 0.158
host_us_per_send: 57.8  # fitted on recent from 60
