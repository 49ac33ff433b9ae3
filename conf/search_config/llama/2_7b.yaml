# Llama 2 7B: every head has its own keys and values.
train_settings:
  model_size_in_b: 7
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 11008
  num_heads: 32
  num_kv_heads: 32
  vocab_size: 32000
  seq_length: 4096
  rope_theta: 10000
  num_nodes: 16
  global_batch_size: 1024
  num_tokens_in_b: 2000
