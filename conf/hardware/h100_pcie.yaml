# The link rates are assumed, and so is the efficiency, which is lower because of the lower power limit.
like: h100
name: H100 80GB PCIe
pattern: '^(?=.*PCIe)(?!.*NVL\b).*\bH100\b'
peak_tflops: {fp32: 51, fp16: 756, bf16: 756, fp8: 1513}
memory_gb_per_s: 2000
multiprocessors: 114
matmul_efficiency: 0.62
link_gb_per_s: 35
network_gbps_per_node: 400
