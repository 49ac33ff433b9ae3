# This preset recommends a dense model size. It is also the base of every size that has no file, such as qwen3/8b.
train_settings:
  model_size_in_b: null
  num_nodes: 8
