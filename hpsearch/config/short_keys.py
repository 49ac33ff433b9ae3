"""Translates between short keys, such as num_nodes, tp and model, and their full dotted keys."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from hpsearch.config import legacy
from hpsearch.config.settings import DECLARED_DEFAULTS, Settings
from hpsearch.config.validation import keys_of, shown
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device
from hpsearch.core.knobs import KNOBS, WITH_KEYS, Knob

TOP_LEVEL = frozenset((*Settings.model_fields, *legacy.DEFAULTS, "hydra"))
_TRAIN = "search_config.train_settings."
_ANY_MODEL = "hf/auto"


def with_full_keys(values: Mapping[str, Any], groups: Collection[str] = ()) -> dict[str, Any]:
    """Expands each short key, keeping its ~ and dropping its +. The user's own config `groups` keep their names."""
    full: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for typed, value in values.items():
        name = typed.lstrip("+~")
        key = "~" * typed.startswith("~") + (name if name in groups else full_key(name))
        for other, earlier in full.items():
            is_long = name == key and spellings[other] == other  # of two long spellings, the later one wins
            if not is_long and (_contradicts(key, value, other, earlier) or _contradicts(other, earlier, key, value)):
                pair = f"{spellings[other]}={shown(other, earlier)} and {name}={shown(key, value)}"
                raise InputError(f"{pair} both set {max(key, other, key=len)}. Give only one of them.")
        full[key], spellings[key] = value, name
    if spellings.get(f"{_TRAIN}hf_config") == "model" and f"{_TRAIN}hf_config" in full:
        preset = full.get("search_config", _ANY_MODEL)
        if not str(preset).lower().startswith("hf/"):
            raise InputError(
                f"model={full[f'{_TRAIN}hf_config']} is not allowed with search_config={preset}, which is another "
                f"model. Give only one of them: model means search_config={_ANY_MODEL}."
            )
        full = {"search_config": preset} | full
    return full


def full_key(name: str) -> str:
    """Expands one short key. An unknown name is returned unchanged, and is reported with the other unknown keys."""
    first, dot, rest = name.partition(".")
    if first in TOP_LEVEL:
        return name
    if name in KNOBS and not KNOBS[name].key:
        raise InputError(f"{name} cannot be set: it follows from the number of GPUs and the other parallel sizes.")
    meanings = _meanings(name) or [f"{key}{dot}{rest}" for key in _meanings(first)]  # as in environment.NCCL_DEBUG
    meanings = [key for key in meanings if key.startswith(_TRAIN)] or meanings
    if meanings[1:]:
        raise InputError(f"{name} is ambiguous: it could be {' or '.join(meanings)}. Write the one that you mean.")
    return meanings[0] if meanings else name


def shortened(arguments: Sequence[str]) -> list[str]:
    """Spells each argument's key as briefly as keeps its meaning."""
    parts = (argument.partition("=") for argument in arguments)
    short = [_shortest(key) + equals + value for key, equals, value in parts]
    preset = f"search_config={_ANY_MODEL}"
    if preset in short and any(one.startswith("hf_config=") for one in short):
        return [re.sub("^hf_config=", "model=", one) for one in short if one != preset]
    return short


def training_only(keys: Collection[str], knobs: Iterable[Knob]) -> list[str]:
    """Warns about training knobs, such as tp, that were probably meant for the inference search."""
    twins = [knob.short for knob in knobs if knob.key and full_key(knob.short) != f"search_config.{knob.key}"]
    return [
        f"{short} has no effect: it applies only to training. For the inference search, write run.{short}."
        for short in twins
        if full_key(short) in keys
    ]


def _shortest(key: str) -> str:
    parts = key.split(".")
    for start in range(len(parts) - 1, 0, -1) if key.startswith("search_config.") else ():
        with suppress(InputError):  # the name is ambiguous
            if full_key(name := ".".join(parts[start:])) == key:
                return name
    return key


def _meanings(name: str) -> list[str]:
    return [key for spelling, key in all_spellings().items() if spelling.endswith(f".{name}")]


@cache
def all_spellings() -> dict[str, str]:
    """Maps every dotted spelling of a key, including a knob's short name, to the full key."""
    keys = [*keys_of(Settings), *DECLARED_DEFAULTS, *(f"hardware.{key}" for key in keys_of(Device))]
    knobs = {f"search_config.{knob.key}": knob.short for knob in WITH_KEYS}
    shorts = {f"{key.rpartition('.')[0]}.{short}": key for key, short in knobs.items()}
    return {key: key for key in keys} | shorts | {f"{_TRAIN}model": f"{_TRAIN}hf_config"}


def _contradicts(key: str, value: object, inner_key: str, inner_value: object) -> bool:
    """Says whether one argument sets the other's key to a different value, directly or inside a mapping."""
    if key == inner_key:
        return str(value) != str(inner_value)
    if isinstance(value, dict):
        return any(_contradicts(f"{key}.{name}", one, inner_key, inner_value) for name, one in value.items())
    return key == "hardware" and _contradicts("hardware.card", value, inner_key, inner_value)
