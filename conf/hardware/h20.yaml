# It has Hopper's memory and links, with a seventh of the matrix rate. The efficiencies are assumed to be high, since so
# slow a processor seldom waits for data.
like: h100
name: H20
fitted: false
pattern: '(?<![a-z\d])H20(?!\d)'
memory_gb: 96
stored_with_reported_memory: true
peak_tflops: {fp32: 44, fp16: 148, bf16: 148, fp8: 296}
memory_gb_per_s: 4000
multiprocessors: 78
matmul_efficiency: 0.92
matmul_ramp: 100
attention_efficiency: 0.6
vendor_attention_efficiency: 0.8
link_gb_per_s: 380
network_gbps_per_node: 1600
