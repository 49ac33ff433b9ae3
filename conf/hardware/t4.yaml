# The efficiencies and link rates are assumed, and were not fitted to any published run.
name: T4
pattern: '\bT4\b'
memory_gb: 16
usable_memory: 0.92  # ECC takes a share of GDDR memory
context_gib: 0.6
peak_tflops: {fp32: 8.1, fp16: 65}
memory_gb_per_s: 320
multiprocessors: 40
flash_attention: false
matmul_efficiency: 0.45  # it cannot sustain its boost clock at 70 W
attention_efficiency: 0.2
link_gb_per_s: 6
network_gbps_per_node: 50
