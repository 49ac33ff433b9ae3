train_settings:
  model_size_in_b: 8
  num_nodes: 16
  global_batch_size: 512
  num_tokens_in_b: 15000
