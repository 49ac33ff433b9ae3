# The efficiencies and link rates are assumed, and were not fitted to any published run.
name: MI300X
pattern: '\bMI300X\b'
memory_gb: 192
usable_memory: 0.998
context_gib: 2
peak_tflops: {fp32: 163, fp16: 1307, bf16: 1307, fp8: 2615}
memory_gb_per_s: 5300
multiprocessors: 304
matmul_efficiency: 0.5
attention_efficiency: 0.25
memory_efficiency: 0.7
is_mesh: true
link_gb_per_s: 300  # over all seven links, each nominally 64
network_gbps_per_node: 3200
