# The same parts of PyTorch as the built-in engine, read from its source. No run of it was fitted.
like: torch
name: torchtitan
frameworks: [torchtitan]
precisions: [fp32, bf16, fp8]
context_parallel: true
fused: [rms_norm]
recompute_stops_early: false
