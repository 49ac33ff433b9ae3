# In every file of this folder, the memory, the dense peaks and the multiprocessor count are the vendor's figures.
# "fitted from X" marks a value that benchmarks/fit.py fits to published runs, starting from the prior X.
name: A100 80GB
fitted: true
pattern: '^(?!.*PCIe).*\bA100\b'
memory_gb: 80
peak_tflops: {fp32: 19.5, fp16: 312, bf16: 312}
memory_gb_per_s: 2039
multiprocessors: 108
matmul_efficiency: 0.834  # fitted from 0.85
matmul_ramp: 112  # fitted from 200
attention_efficiency: 0.53  # fitted from 0.65
memory_efficiency: 0.723  # fitted from 0.8
link_gb_per_s: 247  # fitted from 220
link_latency_us: 2.68  # fitted from 3
network_gbps_per_node: 800  # clusters range from 400 to a DGX's 1600
network_latency_us: 15.4  # fitted from 10
