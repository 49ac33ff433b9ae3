# "fitted from X" marks what benchmarks/inference_accuracy.py fits to its published latencies, with X as the prior.
name: FasterTransformer
precisions: [fp32, fp16, bf16]
dropout: false
attention_on_any_card: true
fused: [qkv, rotary, rms_norm, swiglu, softmax, experts]
matmul_speed: 0.922  # fitted from 0.95
pointwise_speed: 0.549  # fitted from 0.8
attention_speed: 0.8
cache_speed: 1  # fitted from 0.8
network_speed: 1  # fitted from 0.7
wait_us_per_collective: 20.2  # fitted from 10
host_us_per_kernel: 5
host_us_per_collective: 20
host_us_per_send: 20
host_us_per_token: 601  # fitted from 200
