name: A100 80GB
pattern: '\bA100\b(?!.*PCIe)'
memory_gb: 80
peak_tflops: {fp32: 19.5, fp16: 312, bf16: 312}
memory_gb_per_s: 2039
multiprocessors: 108
link_gb_per_s: 230
network_gbps_per_node: 1600
