# A toy that trains on this machine in about a minute.
default_hardware: local
train_settings:
  num_layers: 4
  hidden_size: 128
  ffn_hidden_size: 384
  num_heads: 4
  num_kv_heads: 2
  vocab_size: 1024
  seq_length: 128
  num_tokens_in_b: 1
  limit_search_runs: 30
  max_steps_per_run: 8
