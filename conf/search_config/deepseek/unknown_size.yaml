# This preset recommends a model size. It is also the base of every size that has no file, such as deepseek/30b.
train_settings:
  architecture: deepseek_v3
  model_size_in_b: null
  num_nodes: 32
