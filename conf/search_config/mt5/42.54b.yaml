train_settings:
  model_size_in_b: 42.54
  num_nodes: 40
  global_batch_size: 1920
  num_tokens_in_b: 1000
