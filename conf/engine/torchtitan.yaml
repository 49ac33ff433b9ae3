name: torchtitan
step_time_pattern: '(?<!validate )step: +(?P<step>\d+) .*tps: (?P<tokens_per_second_per_gpu>[\d,]+)'
peak_memory_pattern: 'memory: +(?P<reserved_gib>[\d.]+)GiB\('
layout_pattern: 'Building device mesh with parallelism: (?P<pairs>.*)'
