train_settings:
  model_size_in_b: 3.2
  num_nodes: 20
  global_batch_size: 1920
  num_tokens_in_b: 1000
