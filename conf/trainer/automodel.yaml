# NeMo Automodel uses FSDP2 and PyTorch's pipelines, with Transformer Engine's kernels and a fused loss.
like: fsdp
name: NeMo Automodel
frameworks: [nemo-automodel, automodel]
usual: {mbs: 1, zero_stage: 3, act_ckpt: as_needed, routing: balanced}
precisions: [fp32, fp16, bf16, fp8, mxfp8]
pipeline_zero_stages: [0, 1, 2, 3]
folds_experts: true
flex_dispatchers: true
zero_groups: true
fused: [qkv, rotary, rms_norm, swiglu, experts, scan, quantize]
vendor_attention: true
fp32_gradients: []  # its recipes keep weights, gradients and moments in bf16
widens_gradients: false
attention_speed: 1
pointwise_speed: 0.559  # fitted on recent from 0.7
network_speed: 0.93  # fitted on recent from 0.8
expert_speed: 0.932  # fitted on recent from 0.8
host_us_per_routing: 500
