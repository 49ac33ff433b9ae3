# A toy version of gpt_neox/0.83b_ppo that trains on this machine.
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
  global_batch_size: 24
workload:
  objective: ppo
  num_layers_unfrozen: 1
  num_rollouts: 24
  max_new_tokens: 8
  ppo_epochs: 2
  reward_layers: 1
  reward_hidden_size: 64
