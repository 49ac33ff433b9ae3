like: v100
name: V100 16GB
memory_gb: 16
usable_memory: 0.986
