name: the built-in engine
frameworks: [torch, hpsearch]
precisions: [fp32, fp16, bf16]
pipeline_zero_stages: [0, 1]
context_parallel: false
copies_kv_heads: false
dropout: false
recompute_stops_early: true
always_copies_weights: true
sharded_loss_peak_bytes: 16
reduces_in_fp32: true
dp_overlap: 0.8
