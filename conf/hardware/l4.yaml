# No published run was fitted: the efficiencies and links are assumed.
name: L4
pattern: '\bL4\b'
memory_gb: 24
usable_memory: 0.92  # ECC takes a share of GDDR memory
context_gib: 0.8
peak_tflops: {fp32: 30.3, fp16: 121, bf16: 121, fp8: 242}
memory_gb_per_s: 300
multiprocessors: 58
matmul_efficiency: 0.5  # 72 W do not hold the boost clock
attention_efficiency: 0.45
link_gb_per_s: 10
