train_settings:
  model_size_in_b: 0.126
  num_nodes: 8
  global_batch_size: 256
