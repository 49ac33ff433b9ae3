# This is the built-in engine. benchmarks/traced_memory.py checks its predicted memory against traces.
# It has never been timed on a GPU, so its speeds are assumed: those of the FSDP profile, with DTensor's overhead.
like: fsdp
name: the built-in engine
fitted: false
traced: true
frameworks: [torch, hpsearch]
precisions: [fp32, fp16, bf16]
context_parallel: false  # PyTorch's CP runs only on GPUs, so it could not be tested
flexible_attention: false
copies_kv_heads: false
fused: []
recompute_stops_early: true
loss_traffic_bytes: 40
loss_saved_bytes: 4
loss_peak_bytes: 12
sharded_loss_peak_bytes: 16
always_copies_weights: true
attention_speed: 1
host_us_per_kernel: 20
host_us_per_collective: 300
host_us_per_send: 300
reduces_in_fp32: true
dp_overlaps_pipeline: false
gpipe_when_short: true
attention_on_any_card: true
