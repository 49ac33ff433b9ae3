# An H100's processor with more and faster memory.
like: h100
name: H200
pattern: '\bH200\b(?!.*NVL)'
memory_gb: 141
memory_gb_per_s: 4800
