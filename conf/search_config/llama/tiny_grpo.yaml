# A toy version of TRL's GRPO that trains on this machine.
default_hardware: local
train_settings:
  num_layers: 2
  hidden_size: 128
  num_heads: 4
  vocab_size: 1024
  seq_length: 64
  num_tokens_in_b: 1
  limit_search_runs: 20
  max_steps_per_run: 10
workload:
  objective: grpo
  max_new_tokens: 8
  num_generations: 4
