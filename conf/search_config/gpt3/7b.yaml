train_settings:
  model_size_in_b: 7
  num_nodes: 16
  global_batch_size: 2048
