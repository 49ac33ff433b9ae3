"""Writes the flags for a model's features in each release, and finds where the user's own flags differ."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from hpsearch.core.model import Model
from hpsearch.core.recipe import Version
from hpsearch.trainers import mcore
from hpsearch.trainers.mcore.features import BALANCING_LOSS, DEFAULTS
from hpsearch.trainers.merging import Values

_RENAMED = {
    "layernorm_zero_centered_gamma": "apply-layernorm-1p",
    "rope_scaling": "use-rope-scaling",
    "seq_len_interpolation_factor": "rotary-seq-len-interpolation-factor",
    "apply_rope_fusion": "rope-fusion",
    "yarn_rotary_scaling_factor": "rotary-scaling-factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale-all-dim",
}
_IGNORED = "attention_latent_norm_epsilon"  # only DeepSeek-V4's attention reads it
# The first release with a flag for each of these settings. None means that no release has one.
_SINCE: dict[str, Version | None] = {
    "original_max_position_embeddings": Version(0, 20),
    **dict.fromkeys(("beta_fast", "beta_slow", _IGNORED)),
}
_HAS_YARN = Version(0, 19)  # outside latent attention
# Flags that change the model just by being present, even if the searched model has no such feature.
_ADD_TO_A_MODEL = (
    *("multi-latent-attention", "q-lora-rank", "mtp-num-layers", "moe-shared-expert-intermediate-size"),
    *("moe-shared-expert-gate", "moe-latent-size", "moe-layer-freq", "experimental-attention-variant"),
    *("attention-output-gate", "qk-layernorm"),
)
_NOT_ARCHITECTURE = ("no-rope-fusion", "moe-router-dtype", "yarn-correction-range-round-to-int")
# For the flags that take a list or a period, these say which layers a period selects.
_PERIODIC: dict[str, Callable[[int, int], bool]] = {
    "moe-layer-freq": lambda layer, period: layer % period == 0,
    "no-rope-freq": lambda layer, period: (layer + 1) % period == 0,
    **dict.fromkeys(("linear-attention-freq", "window-attn-skip-freq"), lambda layer, period: (layer + 1) % period > 0),
}
_RUN = r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?"


def flags(model: Model, release: Version) -> dict[str, object]:
    return {
        _flag(key, value): _spelled(value) if isinstance(value, list) else value is False or value
        for values in mcore.features(model).values()
        for key, value in values.items()
        if _has_flag(key, values, release)
    }


def left_out(model: Model, release: Version) -> list[str]:
    """Returns warnings about minor settings for which this release has no flag."""
    said = []
    for name, values in mcore.features(model).items():
        missing = [key for key in values if not _has_flag(key, values, release)]
        if missing == list(values):
            said.append(
                f"megatron.sh leaves out this model's {name}, since its flags came with megatron-core {_HAS_YARN}."
            )
            continue
        for key in (key for key in missing if values[key] != DEFAULTS.get(key)):
            when = f"before megatron-core {_SINCE[key]}" if _SINCE[key] else "(Megatron-Bridge has an override)"
            when = "that latent attention reads" if key == _IGNORED else when
            said.append(f"this model's {name} has {key}={values[key]:g}, for which Megatron-LM has no flag {when}.")
    return said


def differences(model: Model, release: Version, given: Values) -> list[str]:
    """Returns warnings about arguments that build different features from those of the searched model."""
    ours, usual = flags(model, release), {_flag(key, True): value for key, value in DEFAULTS.items()}
    of_the_loss = [_flag(key, True) for key in mcore.features(model).get(BALANCING_LOSS, ())]
    names = [
        name for name in dict.fromkeys([*ours, *_ADD_TO_A_MODEL]) if name not in (*_NOT_ARCHITECTURE, *of_the_loss)
    ]
    is_latent = "multi-latent-attention" in given
    usual |= {"rope-type": "yarn" if is_latent else "rope", "position-embedding-type": "learned_absolute"}
    differing = [
        name for name in names if _meaning(name, usual | dict(given), model) != _meaning(name, usual | ours, model)
    ]
    if not differing:
        return []
    key = f" To search for your multi-token prediction, set mtp_layers={given.get('mtp-num-layers') or 0}."
    warning = (
        f"your command has {_quoted(differing, given) or 'no flags'} where the search's model has "
        f"{_quoted(differing, ours) or 'none'}. "
        "Your flags are kept, so you will train a different model from the one that was searched."
    )
    return [warning + key * ("mtp-num-layers" in differing)]


def _has_flag(key: str, feature: Values, release: Version) -> bool:
    if feature.get("position_embedding_type") == "yarn":
        return release >= _HAS_YARN
    return key not in _SINCE or ((since := _SINCE[key]) is not None and release >= since)


def _flag(key: str, value: object) -> str:
    return "no-" * (value is False) + _RENAMED.get(key, key.replace("_", "-"))


def _spelled(marks: Sequence[int]) -> str:
    """Writes a value for each layer as the Python expression that Megatron accepts."""
    runs = "+".join(f"[{mark}]*{len(list(run))}" for mark, run in groupby(marks))
    count = len(marks)
    period = next(n for n in range(1, count + 1) if count % n == 0 and list(marks[:n]) * (count // n) == marks)
    return min(runs, f"[{','.join(map(str, marks[:period]))}]*{count // period}", key=len).join("()")


def _meaning(name: str, values: Values, model: Model) -> object:
    """Normalises a flag's value, so that two spellings compare equal. Zero counts as unset, and a switch as True."""
    if (value := values.get(name)) is None or isinstance(value, bool):
        return value or None
    text = str(value).replace(" ", "")
    if re.fullmatch(rf"\(?{_RUN}(\+{_RUN})*\)?", text):
        return [int(mark) for run, times in re.findall(_RUN, text) for mark in run.split(",") * int(times or 1)]
    if name in _PERIODIC and re.fullmatch("[1-9][0-9]{0,4}", text):
        return [_PERIODIC[name](layer, int(text)) for layer in range(model.num_layers)]
    try:
        return float(text) or None
    except ValueError:
        return {"": True, "gdn": "gated_delta_net"}.get(text, text)


def _quoted(names: Sequence[str], values: Mapping[str, object]) -> str:
    stated = ((name, "" if values[name] is True else values[name]) for name in names if name in values)
    return " ".join(f"--{name} {value}".strip() for name, value in stated)
