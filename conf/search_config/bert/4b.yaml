train_settings:
  model_size_in_b: 4
  num_nodes: 16
  global_batch_size: 2048
  num_tokens_in_b: 1800
