# This is a typical eager PyTorch trainer, used for any trainer that has no file here. No value was fitted.
# It has Megatron's layout but few of its kernels: norms, rotary positions, activations and the loss are chains of
# plain operations, each of which saves its input. Its speeds lie among those fitted to the other trainers.
name: a generic eager trainer
vocab_multiple: 8
fused: [qkv]
gradient_buffers: true
matmul_speed: 0.95
pointwise_speed: 0.9
host_us_per_kernel: 15
host_us_per_collective: 80
host_us_per_send: 300
host_us_per_step: 500
network_speed: 0.7
dp_overlap: 0.3
