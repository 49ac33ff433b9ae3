"""The features that set a model apart from a plain GPT, Llama or Mixtral, as megatron-core settings."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from hpsearch.core.model import Layer, Model
from hpsearch.models.blocks import Attention, Experts, GatedDeltaNet, LatentAttention
from hpsearch.trainers.mcore import rope
from hpsearch.trainers.mcore.parts import among, blocks_of, is_hybrid
from hpsearch.trainers.merging import Values

ROPE_SCALING, PARTIAL_ROPE, QK_NORM = "RoPE scaling", "partly rotated heads", "QK norm"
BALANCING_LOSS, PREDICTION = "a balancing loss", "multi-token prediction"
# Megatron-LM's defaults, other than those that are None or false.
DEFAULTS: Values = {
    **{"kv_lora_rank": 32, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128},
    **{"rotary_percent": 1.0, "rope_scaling_factor": 8.0, "rotary_scaling_factor": 1.0, "mscale": 1.0},
    **{"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0},
    **{"yarn_original_max_position_embeddings": 4096, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0},
    **{"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"mamba_head_dim": 64, "mamba_num_groups": 8, "mamba_state_dim": 128},
    **{"moe_layer_freq": 1, "moe_router_score_function": "softmax"},
}


@lru_cache(maxsize=64)
def features(model: Model) -> Mapping[str, Values]:
    """Maps the name of each feature that the model has to its settings. A list has an entry for each layer."""
    blocks = blocks_of(model)
    every = {
        **_of_attention(model),
        ROPE_SCALING: rope.scaling(model),
        **_of_recurrence(model),
        **(_of_experts(model, blocks.experts) if blocks.experts else {}),
        "a clamped activation": {
            "activation_func_clamp_value": blocks.mlp.clamp,
            "glu_linear_offset": blocks.mlp.clamp and 1.0,
        },
        "zero-centred norms": {"layernorm_zero_centered_gamma": blocks.norm.zero_centered or None},
        PREDICTION: {"mtp_num_layers": len(model.prediction) or None},
    }
    stated = {name: {key: one for key, one in values.items() if one is not None} for name, values in every.items()}
    return {name: values for name, values in stated.items() if values}


def _of_attention(model: Model) -> dict[str, Values]:
    attention = blocks_of(model).attention
    if isinstance(attention, LatentAttention):
        return {"latent attention": _latent(model, attention)}

    def layers_where(holds: Callable[[Attention], object]) -> list[int] | None:
        found = set(map(bool, map(holds, among(model.layer_blocks, Attention))))
        return _marked(model, lambda layer: any(map(holds, among(layer, Attention)))) if len(found) > 1 else None

    norm = attention.head_norm if not attention.norms_all_heads else None
    return {
        QK_NORM: {"qk_layernorm" if norm.learned else "qk_l2_norm": True} if norm else {},
        PARTIAL_ROPE: {"rotary_percent": attention.rotary if 0 < attention.rotary < 1 else None},
        "layers without RoPE": {"no_rope_freq": layers_where(lambda one: not one.rotary)},
        "a window in some layers": {"window_attn_skip_freq": layers_where(lambda one: one.window)},
        "attention sinks": {"softmax_type": "learnable" if attention.sinks else None},
        "gated attention": {"attention_output_gate": attention.output_gate or None},
    }


def _latent(model: Model, attention: LatentAttention) -> Values:
    eps = attention.latent_norm.eps
    # The config defaults to YaRN, and the fused kernel supports nothing else.
    unscaled = {"rope_type": "rope", "rotary_scaling_factor": 1.0, "apply_rope_fusion": False}
    return {
        "multi_latent_attention": True,
        "q_lora_rank": attention.query_rank,
        "kv_lora_rank": attention.kv_rank,
        "qk_head_dim": attention.head_dim - attention.rotary_dim,
        "qk_pos_emb_head_dim": attention.rotary_dim,
        "v_head_dim": attention.value_dim,
        "qk_layernorm": True,  # in latent attention, this means the norms of the latents
        "attention_latent_norm_epsilon": eps if eps != (blocks_of(model).norm.eps or 1e-5) else None,
        **({} if rope.scaling(model) else unscaled),
    }


def _of_recurrence(model: Model) -> dict[str, Values]:
    blocks, found = blocks_of(model), dict[str, Values]()
    if linear := blocks.linear:
        found["Gated DeltaNet"] = {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": _marked(model, lambda layer: among(layer, GatedDeltaNet)),
            "linear_conv_kernel_dim": linear.conv_kernel,
            "linear_key_head_dim": linear.state_dim,
            "linear_value_head_dim": linear.head_dim,
            "linear_num_key_heads": linear.groups,
            "linear_num_value_heads": linear.heads,
        }
    if mamba := blocks.mamba:
        found["Mamba-2"] = {
            "mamba_num_heads": mamba.heads,
            "mamba_head_dim": mamba.head_dim,
            "mamba_num_groups": mamba.groups,
            "mamba_state_dim": mamba.state_dim,
        }
    return found


def _of_experts(model: Model, experts: Experts) -> dict[str, Values]:
    router, blocks = experts.router, blocks_of(model)
    is_grouped = router.groups > router.groups_per_token
    # DeepSeek's loss balances each sequence, and the models that copied its router copied that too.
    by_sequence = router.balancing_loss and (router.balancing_bias or isinstance(blocks.attention, LatentAttention))
    has_dense_layers = blocks.dense and not is_hybrid(model)  # a hybrid's pattern already says where they are
    return {
        "dense layers among the experts": {
            "moe_layer_freq": _marked(model, lambda layer: among(layer, Experts)) if has_dense_layers else None
        },
        "shared experts": {
            "moe_shared_expert_intermediate_size": experts.shared_width or None,
            "moe_shared_expert_gate": experts.shared_gate or None,
        },
        "experts behind a latent": {"moe_latent_size": experts.latent},
        "its routing settings": {
            "moe_router_score_function": router.score if router.score != "softmax" else None,
            "moe_router_pre_softmax": (router.score == "softmax" and not router.normalized) or None,
            "moe_router_topk_scaling_factor": router.scale if router.scale != 1 else None,
            "moe_router_num_groups": router.groups if is_grouped else None,
            "moe_router_group_topk": router.groups_per_token if is_grouped else None,
            "moe_router_enable_expert_bias": router.balancing_bias or None,
            "moe_router_dtype": "fp32" if router.in_fp32 else None,
            "moe_apply_probs_on_input": router.weighs_inputs or None,
        },
        BALANCING_LOSS: {
            "moe_router_load_balancing_type": "seq_aux_loss" if by_sequence else None,
            "moe_aux_loss_coeff": router.balancing_loss or None,
        },
    }


def _marked(model: Model, holds: Callable[[Layer], object]) -> list[int]:
    by_kind = [int(bool(holds(layer))) for layer in model.distinct_layers]
    return [by_kind[kind] for kind in model.layer_kinds]
