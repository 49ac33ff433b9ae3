"""Reads the settings that weight shapes do not show, under the many names that modules and configs have for them."""

import math
from typing import Any

from torch import nn

from hpsearch.models.mapping.survey import Settings

_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_OF_A_MODULE = {
    "heads": ("num_heads", "num_attention_heads", "n_heads", "n_head"),
    "head_dim": ("head_dim", "head_size", "attention_head_size", "dim_head", "d_head"),
    "window": ("sliding_window",),
    "compression": ("compress_rate",),
    "cap": ("attn_logit_softcapping",),
    "borrows_kv": ("is_kv_shared_layer",),
    "per_token": ("top_k", *_PER_TOKEN),
    "state_dim": ("ssm_state_size",),
    "key_dim": ("head_k_dim",),
    "scan_chunk": ("chunk_size",),
}
_STREAMS = ("hc_mult", "hc_count", "altup_num_inputs", "num_residual_streams")
_PASSES = ("num_loops", "loop_num_passes", "n_recurrent_loops", "total_ut_steps", "H_cycles", "L_cycles")
_PREDICTION = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def first(holder: object, *keys: str) -> int | None:
    values = (_stated(holder, key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def of_module(module: nn.Module) -> Settings:
    own = {name: value for name, value in vars(module).items() if isinstance(value, int | float) and value > 0}
    found = ((name, next((own[key] for key in keys if key in own), None)) for name, keys in _OF_A_MODULE.items())
    return tuple((name, math.ceil(value)) for name, value in found if value)


def of_layer(layer: nn.Module, number: int, config: Any, rotates: bool) -> Settings:
    """Returns a layer's settings. A module's own config comes first, since it may be specific to this layer."""
    config = next((vars(one)["config"] for one in layer.children() if "config" in vars(one)), config)
    types = _stated(config, "layer_types") or ()
    kind = str(types[number]) if number < len(types) else None
    states_window = any("sliding_window" in vars(child) for child in layer.children())
    slides = "sliding" in kind if kind else _stated(config, "use_sliding_window") is not False
    found = {
        "heads": first(config, "num_attention_heads"),
        "window": first(config, "sliding_window") if slides and not states_window else None,
        "chunk": first(config, "attention_chunk_size") if kind == "chunked_attention" else None,
        "per_token": first(config, *_PER_TOKEN),
        "relu": "relu" in (_stated(config, "hidden_act"), _stated(config, "activation_function")),
        "rotary": rotates,
    }
    return tuple((name, int(value)) for name, value in found.items() if value)


def streams(config: object) -> int:
    return first(config, *_STREAMS) or 1


def repeats_layers(config: object) -> bool:
    return any((first(config, key) or 1) > 1 for key in _PASSES)


def predicts_further_tokens(config: object) -> bool:
    return first(config, *_PREDICTION) is not None


def _stated(holder: object, key: str) -> Any:
    try:
        return getattr(holder, key, None)
    except Exception:  # a config refuses to give one value for what differs from layer to layer
        return None
