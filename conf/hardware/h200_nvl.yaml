# The H200 as a PCIe card. Its bridges join two GPUs or four: for four, set bridge_size.
like: h100_nvl
name: H200 NVL
pattern: '^(?=.*(PCIe|NVL\b)).*\bH200\b'
memory_gb: 141
memory_gb_per_s: 4800
matmul_efficiency: 0.72  # it has 600 W, where the H100 NVL has 400
bridge_gb_per_s: 360  # the nominal rate is 450 each way
