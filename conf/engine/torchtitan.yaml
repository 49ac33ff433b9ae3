name: torchtitan
step_time_pattern: '(?<!validate )step: +(?P<step>\d+) .*?tps: (?P<tokens_per_second_per_gpu>[\d,]+)'
# Pipeline stages before the last have no loss, and print a negative one.
loss_pattern: 'step:(?<!validate step:) +\d+ +loss: +(?P<loss>[\d.]+|-?nan|-?inf)'
peak_memory_pattern: 'memory: +(?P<reserved_gib>[\d.]+)GiB\('
# This reads the mesh and the pipeline's micro-batches. Version 0.2 also logs the batch and the model's shape.
# Without EP, the etp that 0.2 logs has no effect, and is not read.
layout_pattern: "Building device mesh with parallelism: (?P<pairs>.*?\\bep=1\\b|.*)\
  |Using pipeline schedule \\w+ with (?P<micro_batches>\\d+) microbatches\
  |global batch size (?P<gbs>\\d+), .* sequence length (?P<seq_length>\\d+),\
  |(?<! )  \"(?:n_layers\": (?P<num_layers>\\d+)|dim\": (?P<hidden_size>\\d+)\
  |n_heads\": (?P<num_heads>\\d+)|n_kv_heads\": (?P<num_kv_heads>\\d+))"
