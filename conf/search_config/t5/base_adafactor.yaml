# Span corruption on T5 v1.1 base, with Flax on a TPU v3-8. For GPUs: hardware=a100 engine=accelerate.
default_hardware: tpu_v3
default_engine: flax
train_settings:
  model_size_in_b: 0.25
  num_layers: 12
  hidden_size: 768
  ffn_hidden_size: 2048
  num_heads: 12
  tied_embeddings: false
  vocab_size: 35000
  seq_length: 512
  decoder_seq_length: 114
  global_batch_size: 256
  num_tokens_in_b: 30
workload:
  optimizer: adafactor
