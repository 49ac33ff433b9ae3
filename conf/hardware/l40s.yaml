# The efficiencies and link rates are assumed, and were not fitted to any published run.
name: L40S
pattern: '\bL40S\b'
memory_gb: 48
usable_memory: 0.925  # ECC takes a share of GDDR memory
context_gib: 1
peak_tflops: {fp32: 91.6, fp16: 362, bf16: 362, fp8: 733}
memory_gb_per_s: 864
multiprocessors: 142
matmul_efficiency: 0.65
link_gb_per_s: 18
network_gbps_per_node: 200
