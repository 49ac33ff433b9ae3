train_settings:
  model_size_in_b: 70
  num_nodes: 64
  global_batch_size: 512
  num_tokens_in_b: 15000
