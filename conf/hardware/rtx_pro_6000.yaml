# The Blackwell Server Edition, on PCIe 5. No published run was fitted: the efficiencies and links are assumed.
name: RTX PRO 6000 Blackwell
pattern: '(PRO[ _-]?6000|RTX[ _-]?6000[ _-]?(PRO|Blackwell))(?![\dD])'
memory_gb: 96
stored_with_reported_memory: true
peak_tflops: {fp32: 117, fp16: 468, bf16: 468, fp8: 936, nvfp4: 1872}
memory_gb_per_s: 1600
multiprocessors: 188
matmul_efficiency: 0.7
link_gb_per_s: 35
network_gbps_per_node: 400
