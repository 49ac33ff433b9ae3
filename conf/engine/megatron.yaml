name: megatron
step_time_pattern: 'iteration +(?P<step>\d+)/.*elapsed time per iteration \(ms\): (?P<ms>[\d.]+)(?:.*number of skipped iterations: +(?P<skipped>\d+))?'
peak_memory_pattern: '\| max allocated: (?P<allocated_mib>[\d.]+)'  # Megatron labels these MiB as MB
# Megatron leaves a NaN loss out of the line, and counts it in "nan iterations" only if that step was skipped.
loss_pattern: >-
  (?x)\|\ (?:lm\ loss:\ (?P<loss>\S+)(?!.*nan\ iterations:\ +[1-9])
  |(?P<nan>number\ of\ nan\ iterations:\ +[1-9]
  |global\ batch\ size:\ +\d+\ \|\ loss\ scale:(?=.*skipped\ iterations:\ +0\ )))
# This reads Megatron's first line and its list of arguments, which shows anything that a user's script has changed.
layout_pattern: >-
  (?x) using\ world\ size:\ (?P<world_size>\d+),\ data-parallel.size:\ (?P<dp>\d+),
  (?:\ (?:resolved\ )?context-parallel\ (?:group\ )?size:\ (?P<cp>\d+))?
  .*tensor-model-parallel\ size:\ (?P<tp>\d+),.*\ pipeline-model-parallel\ size:\ (?P<pp>\d+)
  | \ \ (?:micro_batch_size\ \.+\ (?P<mbs>\d+)
  | global_batch_size\ \.+\ (?P<gbs>\d+)
  | virtual_pipeline_model_parallel_size\ \.+\ (?P<vp>\d+)
  | expert_model_parallel_size\ \.+\ (?P<ep>\d+)
  | recompute_num_layers\ \.+\ (?P<act_ckpt_layers>\d+))
