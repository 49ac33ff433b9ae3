# transformers' models under DeepSpeed's ZeRO. No run of it was fitted.
like: generic
name: DeepSpeed
frameworks: [deepspeed]
vocab_multiple: 1
fused: []
optimizer_holds_master_weights: true
