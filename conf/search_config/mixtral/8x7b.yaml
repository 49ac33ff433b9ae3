train_settings:
  model_size_in_b: 46.7
  num_nodes: 16
  global_batch_size: 1024
  num_tokens_in_b: 2000
