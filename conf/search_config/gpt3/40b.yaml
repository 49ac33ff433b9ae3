train_settings:
  model_size_in_b: 40
  num_nodes: 128
  global_batch_size: 2048
