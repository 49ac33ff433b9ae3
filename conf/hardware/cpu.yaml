# One CPU core, which is a rank under hardware=local. The rates are those of a recent x86 core with gloo.
name: CPU
kind: cpu
memory_gb: 4
usable_memory: 1
context_gib: 0
peak_tflops: {fp32: 0.08}
peak_is_known: false
memory_gb_per_s: 15
multiprocessors: 1
matmul_efficiency: 1
matmul_ramp: 20
attention_efficiency: 1
memory_efficiency: 1
kernel_latency_us: 30
link_gb_per_s: 1
link_latency_us: 300
