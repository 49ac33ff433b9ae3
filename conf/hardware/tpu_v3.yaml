# One core, of which a v3-8 has eight. No run was fitted: the efficiencies and links are assumed.
name: TPU v3
kind: tpu
pattern: '\bTPU v3\b'
memory_gb: 16
usable_memory: 0.97
context_gib: 0.5
peak_tflops: {bf16: 61.5}
memory_gb_per_s: 450
multiprocessors: 2
flash_attention: false
matmul_efficiency: 0.7
kernel_latency_us: 1
link_gb_per_s: 70
