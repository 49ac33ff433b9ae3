# This is a transformers model under DeepSpeed's ZeRO. No value here was fitted to a real run.
like: generic
name: DeepSpeed
frameworks: [deepspeed]
vocab_multiple: 1
fused: []
optimizer_holds_master_weights: true
