# The efficiencies and link rates are assumed, and were not fitted to any published run.
name: RTX 4090
pattern: '\bRTX[ _-]?4090\b(?!.*Laptop)'
memory_gb: 24
usable_memory: 0.98
context_gib: 0.8
peak_tflops: {fp32: 82.6, fp16: 165, bf16: 165, fp8: 330}  # with fp32 accumulation
memory_gb_per_s: 1008
multiprocessors: 128
matmul_efficiency: 0.92
attention_efficiency: 0.85
link_gb_per_s: 8  # through the host: it has no peer-to-peer
network_gbps_per_node: 25
