# This preset recommends a model size. It is also the base of every size that has no file, such as gpt3/13b.
train_settings:
  model_size_in_b: null
  num_nodes: 32
