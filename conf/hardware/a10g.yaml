# The efficiencies and link rates are assumed, and were not fitted to any published run.
name: A10G
pattern: '\bA10G\b'
memory_gb: 24
usable_memory: 0.92  # ECC takes a share of GDDR memory
context_gib: 0.8
peak_tflops: {fp32: 31.5, fp16: 70, bf16: 70}
memory_gb_per_s: 600
multiprocessors: 80
matmul_efficiency: 0.88
attention_efficiency: 0.75
link_gb_per_s: 8
