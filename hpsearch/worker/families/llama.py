"""Llama."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hpsearch.core.job import ModelSpec
from hpsearch.worker.families.parts import LayerArguments, LayerPlan, Parts

_PLAN = LayerPlan(
    norms=("input_layernorm", "post_attention_layernorm"),
    blocks=("self_attn", "mlp"),
    columns=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
    rows=("self_attn.o_proj", "mlp.down_proj"),
)


def build(model: ModelSpec, tp: int, attention: str) -> Parts:
    config = LlamaConfig(
        vocab_size=model.vocab_size,
        max_position_embeddings=model.seq_length,
        hidden_size=model.hidden_size,
        intermediate_size=model.ffn_hidden_size,
        num_hidden_layers=model.num_layers,
        num_attention_heads=model.num_heads,
        num_key_value_heads=model.num_kv_heads,
    )
    config._attn_implementation = attention
    whole = LlamaForCausalLM(config)

    def layer_arguments(device: torch.device) -> LayerArguments:
        rotary = LlamaRotaryEmbedding(config).to(device)
        return lambda hidden, positions: {"position_embeddings": rotary(hidden, positions)}

    return Parts(
        embedding=whole.model.embed_tokens,
        layers=list(whole.model.layers),
        norm=whole.model.norm,
        head=whole.lm_head,
        plan=_PLAN,
        layer_arguments=layer_arguments,
    )
