# This is the 96 GB model. A node has four, with a direct link between each pair. The link rates are assumed.
like: h100
name: GH200
pattern: '\bGH200\b'
memory_gb: 96
memory_gb_per_s: 4000
link_gb_per_s: 250
network_gbps_per_node: 800
