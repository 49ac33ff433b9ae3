train_settings:
  model_size_in_b: 20
  num_nodes: 64
  global_batch_size: 2048
