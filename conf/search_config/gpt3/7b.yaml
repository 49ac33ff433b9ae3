train_settings:
  model_size_in_b: 7
  num_nodes: 16
  global_batch_size: 2048
inference_settings:
  run:
    max_latency_ms: 2000
  benchmark:
    input_len: 60
    output_len: 20
