# PPO on OpenCALM-large, with a DistilBERT reward model.
default_hardware: a100_40gb
train_settings:
  model_size_in_b: 0.83
  seq_length: 1024
  global_batch_size: 16
  gpus_per_node: 1
  num_tokens_in_b: 0.1
workload:
  objective: ppo
  num_layers_unfrozen: 2
  num_rollouts: 128
  max_new_tokens: 40
  ppo_epochs: 4
