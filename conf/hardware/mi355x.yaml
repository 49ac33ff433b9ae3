# The efficiencies and link rates are assumed, and were not fitted to any published run.
like: mi300x
name: MI355X
pattern: '(?<![a-z\d])MI355(?!\d)'
memory_gb: 288
peak_tflops: {fp32: 157, fp16: 2517, bf16: 2517, fp8: 5033, mxfp8: 5033}
memory_gb_per_s: 8000
multiprocessors: 256
link_gb_per_s: 370  # over all seven links, each nominally 76.8
