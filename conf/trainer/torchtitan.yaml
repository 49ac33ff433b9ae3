# torchtitan uses the same parts of PyTorch as the built-in engine. This profile was read from its source, and has been
# compared with real runs of only one MoE model.
like: torch
name: torchtitan
traced: false
frameworks: [torchtitan]
precisions: [fp32, bf16, fp8, mxfp8]
numerics: [expert_capacity]
context_parallel: true
fused: [rms_norm, experts]
folds_experts: true
flex_dispatchers: true
zero_groups: true
splits_backward: true
usual_graphs: full
tp_overlap_when_on: 0.5  # assumed: asynchronous TP is reported to gain 6% for a 70B at TP 8
expert_speed: 0.95  # fitted on recent from 0.85
network_speed: 0.898  # fitted on recent from 0.8
host_us_per_routing: 500
loss_peak_bytes: 17.9  # fitted on recent from 16
allocator_cache: 0.204  # fitted on recent from 0.2
allocator_cache_of_state: 0.182  # fitted on recent from 0.1
recompute_stops_early: false
