# The defaults of the inference search. They are layered just as those of config.yaml are.
search_config:
  inference_settings:
    run:
      model_type: null
      model_train_name: null
      gpus_per_node: auto
      data_type: auto
      time_limit: null
      results_dir: null
      tensor_parallel_sizes: auto
      pipeline_parallel_sizes: auto
      top_n: 10
      max_latency_ms: null
    benchmark:
      input_len: 60
      output_len: 20
      batch_sizes: auto
      beam_width: 1
      topk: 1
      topp: 0.0
      triton_wait_time_s: null
