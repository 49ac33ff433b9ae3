# GB300 NVL72: a GB200 with more memory, faster fp4, and twice the throughput for attention's exponentials.
like: gb200
name: GB300
pattern: '(?<![a-z\d])GB300(?!\d)'
memory_gb: 288
usable_memory: 0.96
peak_tflops: {fp32: 80, fp16: 2500, bf16: 2500, fp8: 5000, mxfp8: 5000, nvfp4: 15000}
matmul_efficiency: 0.733  # fitted on recent from 0.65
nvfp4_efficiency: 0.746  # fitted on recent from 0.6
vendor_attention_efficiency: 0.608  # fitted on recent from 0.6
network_gbps_per_node: 3200
