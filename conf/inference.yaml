# The defaults of the inference and serving searches, which are overridden like those of config.yaml.
# docs/reference.md says what each key means.
search_config:
  inference_settings:
    run:
      engine: torch
      profile: auto
      data_type: auto
      gpus_per_node: auto
      max_latency_ms: null
      top_n: 10
      time_limit: null
      results_dir: null

      max_ttft_ms: null
      max_tpot_ms: null
      percentile: 90
      max_model_len: auto
      kv_cache_dtype: auto
      load_generator: [vllm, bench, serve]

      vllm_model: auto
      vllm_args: []

      command: []
      latency_pattern: 'latency_ms:(?<![\w./-].{11})[ \t]*(?P<ms>\S+)(?:[ \t]+first_token_ms:[ \t]*(?P<first_token_ms>\S+))?(?:[ \t]+step:[ \t]*(?P<step>\d+))?'
      peak_memory_pattern: 'peak_memory_gib:[ \t]*(?P<gib>[\d.]+(?:[eE][-+]?\d+)?)'
      layout_pattern: 'layout:(?P<pairs>(?:[ \t,]+\w+=\S+)+)'

      model_type: null
      model_train_name: null
    benchmark:
      input_len: 60
      output_len: 20
      beam_width: 1
      topk: 1
      topp: 0.0
      triton_wait_time_s: null
    traffic:
      request_rate: null
      concurrency: null
      trace: null
      num_requests: auto
