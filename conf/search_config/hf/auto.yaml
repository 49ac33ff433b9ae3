# The model is the one that hf_config names: a hub name, a folder or a config.json.
train_settings:
  num_nodes: 1
  gpus_per_node: 8
  global_batch_size: 256
