"""Applies engine.traits, with which the user overrides keys of their trainer's profile."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from hpsearch.config.validation import validated
from hpsearch.core.profile import Profile

_FUSED_LOSS_BYTES = {"loss_traffic_bytes": 6, "loss_saved_bytes": 0, "loss_peak_bytes": 2, "sharded_loss_peak_bytes": 2}
_ALL_OR_NONE = {"true": ["fp16", "bf16"], "false": []}


def with_traits(profile: Profile, traits: Mapping[str, Any]) -> Profile:
    if not traits:
        return profile
    stated = {name: _parsed(name, value, getattr(profile, name, None)) for name, value in traits.items()}
    changed = validated(Profile, asdict(profile) | stated, "engine.traits.")
    implied: dict[str, Any] = {name: value for name, value in _FUSED_LOSS_BYTES.items() if name not in traits}
    return replace(changed, **implied) if "loss" in changed.fused else changed


def _parsed(name: str, value: object, usual: object) -> object:
    """Parses a list, which is still text if it came from the command line."""
    if not isinstance(usual, tuple | frozenset) or isinstance(value, list):
        return value
    text = str(value).lower()
    if name == "fp32_gradients" and text in _ALL_OR_NONE:
        return _ALL_OR_NONE[text]
    return [item for word in text.strip("[]").split(",") if (item := word.strip(" '\""))]
