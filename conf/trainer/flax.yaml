# A step that XLA has compiled whole, so the host launches nothing within it. No run of it was fitted.
like: generic
name: Flax
frameworks: [flax]
vocab_multiple: 1
fused: [rms_norm, swiglu, rotary, softmax, qkv]
host_us_per_kernel: 0
host_us_per_step: 0
