# This file is used for any GPU that has no file here. The name and the memory then come from the driver.
name: unknown GPU
memory_gb: 24
peak_tflops: {fp32: 30, fp16: 150, bf16: 150}
peak_is_known: false
memory_gb_per_s: 900
