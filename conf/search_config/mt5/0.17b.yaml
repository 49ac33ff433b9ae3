train_settings:
  model_size_in_b: 0.17
  num_nodes: 4
  global_batch_size: 2048
  num_tokens_in_b: 1000
