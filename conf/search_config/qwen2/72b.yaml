train_settings:
  model_size_in_b: 72.7
  num_nodes: 64
  global_batch_size: 1024
  num_tokens_in_b: 7000
