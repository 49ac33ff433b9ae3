# The built-in engine, generating. It has never been timed on a GPU, so its speeds are assumed.
name: the built-in engine
precisions: [fp32, fp16, bf16]
dropout: false
flexible_attention: false
attention_on_any_card: true
pointwise_speed: 0.85
attention_speed: 0.8
cache_speed: 0.7
network_speed: 0.7
wait_us_per_collective: 20
host_us_per_kernel: 20
host_us_per_collective: 80
host_us_per_send: 100
host_us_per_token: 300
