like: a100_pcie
name: A100 40GB PCIe
memory_gb: 40
usable_memory: 0.987
memory_gb_per_s: 1555
