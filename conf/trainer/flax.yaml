# XLA compiles the whole step, so the host launches no kernels within it. No value here was fitted to a real run.
like: generic
name: Flax
frameworks: [flax]
vocab_multiple: 1
fused: [rms_norm, swiglu, rotary, softmax, qkv]
host_us_per_kernel: 0
host_us_per_step: 0
