train_settings:
  model_size_in_b: 100
  num_nodes: 128
  global_batch_size: 4096
  num_tokens_in_b: 1800
