# The efficiencies and link rates are assumed, and were not fitted to any published run.
name: L4
pattern: '\bL4\b'
memory_gb: 24
usable_memory: 0.92  # ECC takes a share of GDDR memory
context_gib: 0.8
peak_tflops: {fp32: 30.3, fp16: 121, bf16: 121, fp8: 242}
memory_gb_per_s: 300
multiprocessors: 58
matmul_efficiency: 0.5  # it cannot sustain its boost clock at 72 W
attention_efficiency: 0.45
link_gb_per_s: 10
