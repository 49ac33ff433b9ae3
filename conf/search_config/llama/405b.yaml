train_settings:
  model_size_in_b: 405
  num_nodes: 256
  global_batch_size: 2048
  num_tokens_in_b: 15000
