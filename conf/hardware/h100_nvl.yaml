# This is a PCIe card whose NVLink bridges join pairs. The link rates are assumed, and so is the efficiency, which is
# lower because of the lower power limit.
like: h100_pcie
name: H100 NVL
pattern: '^(?=.*NVL\b).*\bH100\b'
memory_gb: 94
stored_with_reported_memory: true
peak_tflops: {fp32: 60, fp16: 835, bf16: 835, fp8: 1671}
memory_gb_per_s: 3900
multiprocessors: 132
bridge_size: 2
bridge_gb_per_s: 240  # the nominal rate is 300 each way
