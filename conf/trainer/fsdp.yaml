# PyTorch FSDP under a tuned trainer with a fused loss, as in LLM Foundry.
name: FSDP
fitted: true
frameworks: [fsdp, fsdp2, llm-foundry, llm-foundry-fsdp]
pipeline_zero_stages: [0, 1]
fused: [qkv, rotary, rms_norm]
dropout: false
loss_traffic_bytes: 10
loss_saved_bytes: 2
loss_peak_bytes: 4
sharded_loss_peak_bytes: 4
matmul_speed: 0.959  # fitted from 0.95
attention_speed: 0.685  # fitted from 0.8
pointwise_speed: 0.844  # fitted from 0.8
host_us_per_step: 492  # fitted from 500
network_speed: 0.681  # fitted from 0.7
dp_overlap: 0.736  # fitted from 0.8
