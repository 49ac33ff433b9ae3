"""Finds the Bridge recipe that is closest to a model, and the overrides that give it the model's features."""

import json
from collections.abc import Mapping

from hpsearch.core.model import Model
from hpsearch.models.blocks import LatentAttention
from hpsearch.trainers import mcore
from hpsearch.trainers.merging import Values, differing

# Recipe names, by family and then by the number of layers.
_RECIPES = {
    "deepseek_v2": {27: "moonlight_16b", 61: "deepseek_v3"},
    "deepseek_v3": {27: "moonlight_16b", 61: "deepseek_v3"},
    "kimi_k2": {61: "kimi_k2"},
    "glm4_moe": {46: "glm45_air_106b", 92: "glm45_355b"},
    "gpt_oss": {24: "gpt_oss_20b", 36: "gpt_oss_120b"},
    "nemotron_h": {52: "nemotron_3_nano", 88: "nemotron_3_super", 108: "nemotron_3_ultra"},
    "qwen3_moe": {48: "qwen3_30b_a3b", 94: "qwen3_235b_a22b"},
    "qwen3_next": {48: "qwen3_next_80b_a3b"},
}
# These turn off features that a recipe may have and the model may lack.
_OFF_IN_EXPERTS: Values = {
    **{"moe_layer_freq": 1, "moe_router_score_function": "softmax"},
    **dict.fromkeys(("moe_router_pre_softmax", "moe_router_enable_expert_bias"), False),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_scaling_factor")),
    "moe_shared_expert_intermediate_size": None,
}
_OFF_IN_HYBRIDS: Values = {"mtp_hybrid_override_pattern": None, "mtp_use_repeated_layer": False}


def recipe(model: Model) -> str:
    by_depth = _RECIPES.get(model.family)
    if not by_depth or (model.family == "nemotron_h" and not model.num_experts):
        return "NAME"
    return f"{by_depth[min(by_depth, key=lambda layers: abs(layers - model.num_layers))]}_pretrain_config"


def overrides(model: Model) -> dict[str, object]:
    """Returns no overrides for a plain model, whose recipe needs only sizes, or for one that needs custom layers."""
    if not (mcore.is_described(model) and (features := mcore.features(model))):
        return {}
    blocks, is_hybrid = mcore.blocks_of(model), mcore.is_hybrid(model)
    attention, is_latent = blocks.attention, isinstance(blocks.attention, LatentAttention)
    stated = {
        "kv_channels": None if is_latent else model.head_dim,
        "layernorm_epsilon": blocks.norm.eps,
        "rotary_base": attention.rotary and int(attention.rope_theta or 0),
        "window_size": blocks.window and [blocks.window - 1, 0],
        "num_moe_experts": model.num_experts,
        "moe_router_topk": model.experts_per_token,
    }
    values: dict[str, object] = {key: value for key, value in stated.items() if value}
    values |= {"share_embeddings_and_output_weights": model.tied_embeddings, "mtp_num_layers": None}
    values |= {"q_lora_rank": None} if is_latent else {}
    values |= {**(_OFF_IN_EXPERTS if model.num_experts else {}), **(_OFF_IN_HYBRIDS if is_hybrid else {})}
    values |= {key: value for settings in features.values() for key, value in settings.items()}
    return {f"model.{key}": value for key, value in values.items()}


def warnings(model: Model, theirs: Mapping[str, str]) -> list[str]:
    """Returns warnings about the model's features. Where the user overrides a feature, their value is kept."""
    said = mcore.departures(model)
    if missing := mcore.gaps(model):
        lack = mcore.no_settings_for(model, missing)
        said.append(f"Megatron's core {lack}. Only sizes are overridden, so your recipe must build exactly this model.")
    ours = {key: "null" if value is None else value for key, value in overrides(model).items()}
    return said + differing(
        theirs, {key: value for key, value in ours.items() if _read(theirs.get(key)) != _read(value)}
    )


def _read(value: object) -> object:
    """Parses an override's value. Zero, false and null all become None."""
    try:
        return (json.loads(value.lower()) if isinstance(value, str) else value) or None
    except ValueError:
        return value
