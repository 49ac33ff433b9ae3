"""Translates RoPE scaling from transformers' names to megatron-core's."""

from typing import Any

from hpsearch.core.model import Model
from hpsearch.models.blocks import LatentAttention
from hpsearch.trainers.mcore.parts import blocks_of

_FIXED_IN_LLAMA_3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def scaling(model: Model) -> dict[str, object]:
    """Returns the settings, which are empty if the model has no scaling or megatron-core lacks its kind."""
    attention = blocks_of(model).attention
    if not (attention.rotary and attention.rope_scaling):
        return {}
    kind, stated = attention.rope_scaling.kind, attention.rope_scaling.settings
    if not (factor := stated.get("factor")):
        return {}
    if isinstance(attention, LatentAttention):
        yarn = _yarn(stated) if kind == "yarn" else {}
        return {"rope_type": "yarn", **yarn} if yarn.pop("correction_range_round_to_int", False) else {}
    if kind == "llama3" and _FIXED_IN_LLAMA_3.items() <= stated.items():
        return {"rope_scaling": True, "rope_scaling_factor": factor}
    if kind == "linear" and factor == int(factor):
        return {"seq_len_interpolation_factor": int(factor)}
    # megatron-core's YaRN rotates whole heads, and is refused together with multi-token prediction.
    if kind == "yarn" and attention.rotary == 1 and not model.prediction and (yarn := _yarn(stated)):
        return {"position_embedding_type": "yarn"} | {f"yarn_{name}": value for name, value in yarn.items()}
    return {}


def _yarn(stated: dict[str, Any]) -> dict[str, object]:
    own, of_all = stated.get("mscale"), stated.get("mscale_all_dim")
    if "attention_factor" in stated or "original_max_position_embeddings" not in stated or (of_all and not own):
        return {}
    return {
        "rotary_scaling_factor": stated["factor"],
        "original_max_position_embeddings": stated["original_max_position_embeddings"],
        "beta_fast": stated.get("beta_fast", 32.0),
        "beta_slow": stated.get("beta_slow", 1.0),
        "mscale": own if of_all else 1.0,  # transformers uses mscale only together with mscale_all_dim
        "mscale_all_dim": of_all or 0.0,
        "correction_range_round_to_int": bool(stated.get("truncate", True)),
    }
