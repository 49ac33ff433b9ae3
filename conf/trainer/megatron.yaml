# Megatron-LM's behaviour was read from its source. "fitted from X" marks a value that benchmarks/fit.py fits to
# published runs, starting from the prior X.
# "fitted on recent" marks a value that is fitted to recent runs, with MoE models and newer cards. Those values do not
# change the predictions for the older runs.
name: Megatron-LM
fitted: true
frameworks: [megatron, megatron-lm, megatron-core, mcore]
usual: {mbs: 1}
usual_with_experts: {zero_stage: 1, dp_overlap: true}
precisions: [fp32, fp16, bf16, fp8, mxfp8, nvfp4]
numerics: [fp8_recipe, gradient_precision, optimizer_precision, precision_aware_optimizer, expert_capacity]
pipeline_zero_stages: [0, 1]  # 2 and 3 are Megatron-FSDP
zero_groups: true
folds_experts: true
flex_dispatchers: true
recomputes_modules: true
usual_graphs: layers
vocab_multiple: 128
fused: [rms_norm, swiglu, rotary, softmax, qkv, accumulation, experts, scan, quantize]
multi_token_prediction: true
tf32: true
vendor_attention: true
keeps_gathered_inputs: false
routes_own_tokens: true
loss_traffic_bytes: 24
loss_saved_bytes: 4
loss_peak_bytes: 6
sharded_loss_peak_bytes: 6
fp32_gradients: [bf16]
gradient_buffers: true
frees_stage_outputs: true
fragmentation: 0.03
allocator_cache: 0.0921  # fitted from 0.1
allocator_cache_of_state: 0.0302  # fitted from 0.02
matmul_speed: 0.955  # fitted from 0.95
pointwise_speed: 0.912  # fitted from 0.9
host_us_per_kernel: 15.1  # fitted from 15
splits_sends: true
tp_overlap: 0.15  # fitted from 0.2
cp_overlap: 0.813  # fitted from 0.8
pp_overlap: 0.622  # fitted from 0.3
dp_overlap: 0.158  # fitted from 0.4
tp_overlap_when_on: 0.722  # this and the next are from nemo.yaml, since NeMo's recipes always overlap
dp_overlap_when_on: 0.741
ep_overlap_when_on: 0.666  # fitted on recent from 0.6
host_us_per_expert: 13.3  # fitted on recent from 25
host_us_per_routing: 1690  # fitted on recent from 1000
host_share_in_graphs: 0.149  # fitted on recent from 0.15
expert_speed: 0.781  # fitted on recent from 0.85
scan_passes: 176  # fitted on recent from 40
