# From container 26.06 on, the MoE recipes capture the whole step in a CUDA graph and overlap EP communication.
like: bridge
name: Megatron-Bridge 26.06
since: '26.06'
usual_with_experts: {dispatcher: hybridep, cuda_graphs: full, ep_overlap: true}
