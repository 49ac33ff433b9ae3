# The link rates are assumed, and so is the efficiency, which is lower because of the lower power limit.
like: a100
name: A100 80GB PCIe
pattern: '^(?=.*PCIe).*\bA100\b'
memory_gb_per_s: 1935
matmul_efficiency: 0.75
link_gb_per_s: 18
network_gbps_per_node: 200
