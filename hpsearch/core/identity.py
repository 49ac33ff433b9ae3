"""Builds the identities under which trials are stored. They must stay the same from release to release."""

import hashlib
import json
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.generation import Generation
from hpsearch.core.model import Model

UNTIMED = {"untimed": True}  # marks a field that affects neither time nor memory, and so is in no identity
# Store format 1 included these fields even at their defaults. Never add to this table: a new field must be part of the
# identity only when it is set.
_ALWAYS_STORED: dict[type, str] = {
    Finetuning: "objective method optimizer master_weights flash_attention lora_rank lora_alpha lora_targets "
    "max_new_tokens num_generations num_rollouts ppo_epochs num_layers_unfrozen reward_layers reward_hidden_size "
    "samples",
    Generation: "beam_width top_k top_p",
}
# Store format 1 gave every model these 32 keys, in this order. The values are used for a shape that lacks the field.
# Never change this table either.
_FORMAT_1_MODEL: dict[str, Any] = {
    **dict.fromkeys(("family", "num_layers", "hidden_size", "ffn_hidden_size", "num_heads", "num_kv_heads")),
    **dict.fromkeys(("vocab_size", "seq_length", "tied_embeddings", "gated_mlp", "head_size")),
    **dict.fromkeys(("num_decoder_layers", "decoder_seq_length", "num_experts", "experts_per_token"), 0),
    **{"sliding_window": None, "full_attention_layers": ()},
    **dict.fromkeys(("attention_bias", "mlp_bias", "activation", "max_positions", "embedding_size")),
    **{"norm_first": True, "parallel_residual": False, "rotary_share": 1.0, "rope_theta": None, "norm_eps": None},
    **{"token_types": 0, "position_buckets": 0, "attention_cap": None, "logit_cap": None, "inspected": None},
}
_SAID_BY_FORMAT_1 = (*_FORMAT_1_MODEL, "window_pattern")  # window_pattern is stored as full_attention_layers


def describe_model(model: Model) -> dict[str, Any]:
    """The model as trials and result files record it: the keys of format 1, then any other option that it sets."""
    released = {key: getattr(model.shape, key, absent) for key, absent in _FORMAT_1_MODEL.items()}
    added = {key: value for key, value in identity_of(model.shape).items() if key not in _SAID_BY_FORMAT_1}
    return released | {"inspected": model.inspected and identity_of(model.inspected)} | added


def identity_of(value: Any) -> dict[str, Any]:
    """A dataclass's fields that differ from their defaults, so that adding a field invalidates no stored trial."""
    if isinstance(value, Model):
        return describe_model(value)
    always = next((names.split() for kind, names in _ALWAYS_STORED.items() if isinstance(value, kind)), [])
    stated = {}
    for field in fields(value):
        if field.metadata == UNTIMED:
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if (own := getattr(value, field.name)) != default or field.name in always:
            stated[field.name] = identity_of(own) if is_dataclass(own) else own
    return stated


def fingerprint(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
