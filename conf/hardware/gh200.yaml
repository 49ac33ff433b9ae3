# The 96 GB part, four to a node, whose pairs are linked directly. The links are assumed.
like: h100
name: GH200
pattern: '\bGH200\b'
memory_gb: 96
memory_gb_per_s: 4000
link_gb_per_s: 250
network_gbps_per_node: 800
