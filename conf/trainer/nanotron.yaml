# Hugging Face's nanotron, as it ran for the Ultra-Scale Playbook.
name: nanotron
fitted: true
frameworks: [nanotron]
zero_stages: [0, 1]
cuts_stages_by_cost: true
fused: [rms_norm, rotary, qkv]
keeps_gathered_inputs: false
loss_traffic_bytes: 56
loss_peak_bytes: 7.92  # fitted from 10
sharded_loss_peak_bytes: 11.3  # fitted from 10
gradient_buffers: true
spare_bytes: 2  # 16-bit gradients beside the fp32 sum
fragmentation: 0.194  # fitted from 0.1
allocator_cache: 0.124  # fitted from 0.1
allocator_cache_of_state: 0.0191  # fitted from 0.02
reduces_in_fp32: true
matmul_speed: 0.96  # fitted from 0.95
pointwise_speed: 0.874  # fitted from 0.8
host_us_per_kernel: 52.5  # fitted from 30
host_us_per_collective: 136  # fitted from 100
host_us_per_send: 4500  # fitted from 1000
host_us_per_step: 972  # fitted from 1000
network_speed: 0.475  # fitted from 0.4
tp_overlap: 0.304  # fitted from 0.3
dp_overlap: 0.198  # fitted from 0.2
