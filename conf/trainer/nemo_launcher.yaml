# NeMo 1 as our overrides run it: Megatron's core, without the overlaps and 16-bit sums of the performance recipes.
like: megatron
name: NeMo 1
frameworks: [nemo-launcher]
copies_kv_heads: false
