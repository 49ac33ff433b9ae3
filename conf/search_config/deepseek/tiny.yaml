# A toy that trains on this machine in about a minute.
default_hardware: local
train_settings:
  architecture: deepseek_v3
  model_size_in_b: 0.00056
  seq_length: 128
  num_tokens_in_b: 1
  limit_search_runs: 30
  max_steps_per_run: 8
