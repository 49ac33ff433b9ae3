# NeMo 2: Megatron's core under NVIDIA's performance recipes.
like: megatron
name: NeMo
frameworks: [nemo]
usual: {mbs: 1, zero_stage: 1, routing: balanced}
fp32_gradients: []  # its performance recipes sum gradients in 16 bits
widens_gradients: false
half_master_weights: true
dropout: false
matmul_speed: 1  # the reference: the cards' efficiencies are those that NeMo reaches
pointwise_speed: 0.585  # fitted from 0.9
host_us_per_kernel: 10.1  # fitted from 10
tp_overlap: 0.722  # fitted from 0.7
dp_overlap: 0.741  # fitted from 0.8
pp_overlap: 0.73  # fitted from 0.7
