"""Reads the quantization_config of a config.json, as the tools that quantise models write it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hpsearch.core.errors import InputError
from hpsearch.core.quantization import PARTS, Part, Quantization
from hpsearch.core.units import Precision
from hpsearch.models.config_json import ConfigJson

_HALVES: tuple[Precision, ...] = ("fp16", "bf16")
_SCALE_BITS = 16
_LISTS_OF_EXCEPTIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
# These modules are sized in the activations' precision anyway, or have almost no weights.
_NEVER_QUANTIZED = re.compile(r"lm_head|embed|norm|bias|router|gate\W*$|vis(?:ion|ual)|projector|conv1d|mtp")
_NAMES_OF_PARTS: dict[Part, str] = {
    "attention": r"attn|attention|mixer|mamba|[qkvo]_proj",
    "mlp": r"shared_expert|(?:mlp|feed_forward)\W+(?:gate|up|down)",
    "experts": r"(?<!shared_)experts",
}


def method_of(config: ConfigJson) -> str | None:
    stated = _stated(config)
    if not stated:
        return None
    method = stated.get("quant_method") or stated.get("quant_algo") if isinstance(stated, dict) else None
    return str(method or "by an unnamed method")[:40]


def quantization_of(config: ConfigJson) -> Quantization | None:
    if not (method := method_of(config)):
        return None
    unknown = Quantization(method=method)
    stated = ConfigJson(_stated(config), config.origin)
    with suppress(InputError):  # vLLM may understand what we do not
        if (read := _READERS.get(method.strip().lower())) and (found := read(stated, replace(unknown, parts=PARTS))):
            excepted = _excepted(stated)
            parts = tuple(part for part in found.parts if part not in excepted)
            return replace(found, parts=parts, has_fp8_cache=_has_fp8_cache(stated))
    return unknown


def keeps_fp8_cache(kv_cache_dtype: str, stored: Quantization | None) -> bool:
    """With auto, vLLM keeps the KV cache in fp8 if the checkpoint asks for that."""
    return bool(stored and stored.has_fp8_cache) if kv_cache_dtype == "auto" else kv_cache_dtype.startswith("fp8")


def _stated(config: ConfigJson) -> Any:
    """Finds the quantization_config, which a multimodal model may have in any of its sub-configs."""
    for part in (config.values, *config.values.values()):
        if isinstance(part, dict) and (stated := part.get("quantization_config") or part.get("compression_config")):
            return stated
    return None


def _has_fp8_cache(stated: ConfigJson) -> bool:
    """ModelOpt names the cache's format, or gives a scheme as compressed-tensors does."""
    asked = stated.values.get("kv_cache_scheme") or stated.values.get("kv_cache_quant_algo")
    if isinstance(asked, dict):
        return (asked.get("num_bits"), asked.get("type")) == (8, "float") and not asked.get("dynamic")
    return str(asked).lower() == "fp8"


def _excepted(stated: ConfigJson) -> set[Part]:
    """Returns the parts to size as unquantised.

    One excepted module is enough, so that memory is never underestimated.
    """
    names = [str(name).lower() for key in _LISTS_OF_EXCEPTIONS for name in _listed(stated, key)]
    names += [str(name).lower() for name in stated.section("dynamic").values]  # GPTQ's settings for single modules
    return {
        part
        for name in names
        if "|" in name or not _NEVER_QUANTIZED.search(name)  # a regular expression may name several
        for part in [part for part, words in _NAMES_OF_PARTS.items() if re.search(words, name)] or PARTS
    }


def _listed(stated: ConfigJson, key: str) -> list[Any]:
    if not isinstance(values := stated.values.get(key) or [], list):
        raise stated.refusal(key, "it must be a list")
    return values


def _in_groups(found: Quantization, bits: int, inputs: int, bits_per_group: int) -> Quantization:
    """A group size of -1 means one scale for each output channel, which every rank can copy."""
    return (
        replace(found, bits=bits + bits_per_group / inputs, group=(1, inputs))
        if inputs > 0
        else replace(found, bits=bits)
    )


def _in_blocks(found: Quantization, stated: ConfigJson, key: str) -> Quantization:
    """Reads the block size of an fp8 checkpoint. Its scales are too few to count."""
    if len(block := stated.numbers(key, (1, 1), least=1)) != 2:
        raise stated.refusal(key, "it must be two sizes, as in [128, 128]")
    return replace(found, bits=8, group=(block[0], block[1]))


def _integers(stated: ConfigJson, found: Quantization) -> Quantization:
    """AWQ and GPTQ store a scale and a zero point for each group."""
    bits = stated.whole("bits", stated.whole("w_bit", 4), most=8)
    inputs = stated.whole("group_size", stated.whole("q_group_size", 128, least=-1), least=-1)
    return _in_groups(replace(found, precisions=_HALVES), bits, inputs, _SCALE_BITS + bits)


def _fp8(stated: ConfigJson, found: Quantization) -> Quantization:
    return _in_blocks(replace(found, precisions=_HALVES, arithmetic="fp8"), stated, "weight_block_size")


def _mxfp4(stated: ConfigJson, found: Quantization) -> Quantization:
    """vLLM pads a rank's share to whole groups."""
    return replace(found, bits=4 + 8 / 32, parts=("experts",), precisions=("bf16",), arithmetic="mxfp8")


def _modelopt(stated: ConfigJson, found: Quantization) -> Quantization | None:
    algorithm = stated.text("quant_algo", "")
    if algorithm == "nvfp4":
        return _in_groups(replace(found, precisions=_HALVES, arithmetic="nvfp4"), 4, stated.whole("group_size", 16), 8)
    return _fp8(stated, found) if algorithm == "fp8" else None


def _compressed_tensors(stated: ConfigJson, found: Quantization) -> Quantization | None:
    """Reads the config only if a single scheme covers all linear layers."""
    groups = stated.section("config_groups")
    schemes = [groups.section(name) for name in groups.values]
    if len(schemes) != 1 or "Linear" not in _listed(schemes[0], "targets"):
        return None
    if not (weights := schemes[0].section("weights")).values:
        return None
    if inputs := schemes[0].section("input_activations").values:
        found = replace(found, arithmetic="nvfp4" if inputs.get("num_bits") == 4 else "fp8")  # int8 runs at that rate
    if weights.values.get("block_structure"):
        return _in_blocks(found, weights, "block_structure")
    bits = weights.whole("num_bits", 8, most=16)
    per_group = (
        8 if weights.text("type", "int") == "float" else _SCALE_BITS + bits * (not weights.flag("symmetric", True))
    )
    return _in_groups(found, bits, weights.whole("group_size", -1, least=-1), per_group)


_READERS: dict[str, Callable[[ConfigJson, Quantization], Quantization | None]] = {
    **dict.fromkeys(("awq", "gptq"), _integers),
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    **dict.fromkeys(("modelopt", "nvfp4"), _modelopt),
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
