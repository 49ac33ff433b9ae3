name: B200
fitted: true
pattern: '\bB200\b'
memory_gb: 180
context_gib: 1.8
peak_tflops: {fp32: 75, fp16: 2250, bf16: 2250, fp8: 4500, mxfp8: 4500, nvfp4: 9000}
memory_gb_per_s: 7700
multiprocessors: 148
matmul_efficiency: 0.513  # fitted from 0.7
fp8_efficiency: 1.32  # fitted on recent from 0.9
mxfp8_efficiency: 1.19  # fitted on recent from 0.85
nvfp4_efficiency: 0.8  # assumed, from the GB200
matmul_ramp: 295  # fitted from 300
attention_efficiency: 0.18  # assumed
vendor_attention_efficiency: 0.389  # fitted from 0.55
link_gb_per_s: 416  # fitted from 600
# link_gb_per_s was fitted to TP traffic and is under half of NVLink's 900, so the next two factors may exceed 1.
all_to_all_efficiency: 0.765  # fitted on recent from 1.2 up to 2.1
flex_efficiency: 1.85  # fitted on recent from 1.5 up to 2.1
link_latency_us: 3.4  # from published all-reduces of 32 KiB
network_gbps_per_node: 3200
network_efficiency: 0.75  # from published all-reduces on four nodes
