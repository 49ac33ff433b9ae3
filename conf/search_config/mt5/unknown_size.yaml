# This preset recommends a model size. It is also the base of every size that has no file, such as mt5/13b.
train_settings:
  model_size_in_b: null
  num_nodes: 32
  global_batch_size: 2048
  num_tokens_in_b: 1000
