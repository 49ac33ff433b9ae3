name: H100 80GB
fitted: true
pattern: '^(?!.*(PCIe|NVL\b)).*\bH100\b'
memory_gb: 80
context_gib: 1.8  # the card's memory minus the largest reserved memory in a published run
peak_tflops: {fp32: 67, fp16: 989, bf16: 989, fp8: 1979}
memory_gb_per_s: 3350
multiprocessors: 132
matmul_efficiency: 0.764  # fitted from 0.72
fp8_efficiency: 0.946  # fitted from 0.9
matmul_ramp: 580  # fitted from 250
attention_efficiency: 0.258  # fitted from 0.35
vendor_attention_efficiency: 0.563  # fitted from 0.6
memory_efficiency: 0.855  # fitted from 0.8
link_gb_per_s: 450  # published all-reduces reach 460 to 480
all_to_all_efficiency: 0.597  # fitted on recent from 0.7 up to 1
flex_efficiency: 0.861  # fitted on recent from 0.8 up to 1
link_latency_us: 2.8  # from published all-reduces of 32 KiB
network_gbps_per_node: 3200  # as in a DGX
