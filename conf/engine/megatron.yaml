name: megatron
step_time_pattern: 'iteration +(?P<step>\d+)/.*elapsed time per iteration \(ms\): (?P<ms>[\d.]+)(?:.*number of skipped iterations: +(?P<skipped>\d+))?'
peak_memory_pattern: '\| max allocated: (?P<allocated_mib>[\d.]+)'  # labelled MB
layout_pattern: 'using world size: (?P<world_size>\d+), data-parallel.size: (?P<dp>\d+),(?: context-parallel size: (?P<cp>\d+))?.*tensor-model-parallel size: (?P<tp>\d+),.* pipeline-model-parallel size: (?P<pp>\d+)'
