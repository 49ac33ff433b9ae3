# QLoRA on four T4s, which have neither bf16 nor flash attention. For Lion: search_config.workload.optimizer=lion.
default_hardware: t4
train_settings:
  model_size_in_b: 7
  seq_length: 256
  global_batch_size: 128
  gpus_per_node: 4
  num_tokens_in_b: 0.01
workload:
  method: qlora_4bit
  lora_rank: 8
  lora_alpha: 16
  lora_targets: [query_key_value]
