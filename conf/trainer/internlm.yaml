# InternLM's trainer: fused kernels from FlashAttention, with ZeRO 1.
name: InternLM
fitted: true
frameworks: [internlm, internevo]
zero_stages: [0, 1]
fused: [rms_norm, swiglu, rotary, qkv]
loss_traffic_bytes: 10
loss_saved_bytes: 2
loss_peak_bytes: 4
sharded_loss_peak_bytes: 4
fp32_gradients: []
gradient_buffers: true
matmul_speed: 0.869  # fitted from 0.95
attention_speed: 0.566  # fitted from 0.7
pointwise_speed: 0.783  # fitted from 0.8
dp_overlap: 0.569  # fitted from 0.7
