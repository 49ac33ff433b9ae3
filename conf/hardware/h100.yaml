name: H100 80GB
pattern: '\bH100\b(?!.*(PCIe|NVL))'
memory_gb: 80
peak_tflops: {fp32: 67, fp16: 989, bf16: 989, fp8: 1979}
memory_gb_per_s: 3350
multiprocessors: 132
link_gb_per_s: 360
network_gbps_per_node: 3200
