train_settings:
  model_size_in_b: 39
  num_nodes: 2
  global_batch_size: 2048
