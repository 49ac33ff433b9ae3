name: nemo
# NeMo's progress bar shows each step more than once, with only three significant digits.
step_time_pattern: 'global_step=(?P<step>[\d.e+]+),.*train_step_timing in s=(?P<seconds>[\d.]+(?:e[-+]\d+)?)'
loss_pattern: 'reduced_train_loss=(?P<loss>[-+]?(?:[\d.]+(?:e[-+]\d+)?|nan|inf))'
peak_memory_pattern: null
layout_pattern: null
