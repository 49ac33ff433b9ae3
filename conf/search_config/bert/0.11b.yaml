train_settings:
  model_size_in_b: 0.11
  num_nodes: 8
  global_batch_size: 256
  num_tokens_in_b: 1800
