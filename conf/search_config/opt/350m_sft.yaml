# TRL's SFT on OPT-350m. With the library's defaults, the run that this is based on left 75% of the memory unused.
default_hardware: a100_pcie
train_settings:
  model_size_in_b: 0.35
  seq_length: 512
  global_batch_size: 64
  precision: bf16
  num_tokens_in_b: 1
workload:
  objective: sft
