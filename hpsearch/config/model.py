"""Builds the model that a search is for."""

import json
import math
from dataclasses import replace
from typing import Any

from hpsearch.config import huggingface
from hpsearch.config.settings import TrainSettings
from hpsearch.config.vocabulary import vocabulary_size
from hpsearch.core.errors import InputError
from hpsearch.core.limits import MOST_LAYERS
from hpsearch.core.model import Model
from hpsearch.core.units import divisors
from hpsearch.models import FAMILIES
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.llama import LlamaLike
from hpsearch.models.other import Other
from hpsearch.models.transformer import Transformer, shape_of

_FROM_CONFIG = "hf"  # presets in this folder of search_config/ read their model from hf_config
_TRAIN = "search_config.train_settings."
_SHAPE_KEYS = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_heads", "num_kv_heads", "head_dim", "vocab_size"),
    *("num_experts", "experts_per_token", "seq_length", "decoder_seq_length"),
)


def resolve_model(
    family: str, train: TrainSettings, gpus: int, notes: list[str], own: Transformer | None = None
) -> Model:
    """Takes a shape from a size, a config or the user's `own` job, and applies the shape keys that are set."""
    if train.architecture and family == _FROM_CONFIG:
        raise InputError(f"{_TRAIN}architecture is not allowed with search_config=hf/auto, where the config names it.")
    family = train.architecture or family
    if family not in (*FAMILIES, _FROM_CONFIG):  # a folder of the user's own
        known = ", ".join(FAMILIES)
        raise InputError(f"search_config names the family {family}, which is none of {known}. Use hf/auto for it.")
    if train.hf_config and family != _FROM_CONFIG:
        raise InputError(f"{_TRAIN}hf_config is allowed only with search_config=hf/auto, not with a {family} preset.")
    given = {key: value for key in _SHAPE_KEYS if (value := getattr(train, key)) is not None}
    if train.vocab_file:
        given["vocab_size"] = tokens = vocabulary_size(f"{_TRAIN}vocab_file", train.vocab_file)
        replaced = f", in place of vocab_size={train.vocab_size}" if train.vocab_size not in (None, tokens) else ""
        notes.append(f"The vocabulary is the {tokens:,} tokens of {train.vocab_file}{replaced}.")
    if own:
        shape = own
    elif family == _FROM_CONFIG:
        shape = _shape_from_config(train, notes)
    else:
        shape = FAMILIES[family].of_size(_size(train, gpus, notes))
    shape = _reshaped(shape, given, notes)
    for key in ("tied_embeddings", "rope_theta"):
        if (value := getattr(train, key)) is not None:
            if isinstance(shape, Other):
                raise InputError(f"{_TRAIN}{key} is not allowed for {shape.family}: change it in its config.json.")
            shape = replace(shape, **{key: value})
    shape = _with_mtp_and_images(shape, train, notes)
    if not isinstance(shape, Other):
        check_shape(shape)
        if problem := shape.problem():
            raise InputError(problem)
    model = shape.build()
    actual = model.num_parameters / 1e9
    if train.model_size_in_b is not None and not 0.85 < actual / train.model_size_in_b < 1.15:
        notes.append(f"This shape has {actual:.3g}B parameters, not model_size_in_b={train.model_size_in_b:g}.")
    return model


def was_stored_as(model: Model, stored: dict[str, Any]) -> bool:
    """Says whether stored trials are of this model, from when it was inspected because it had no family yet."""
    if model.inspected or not (found := stored["inspected"]) or found["code_from"]:
        return False
    try:
        shape = huggingface.read_known(ConfigJson(json.loads(found["config"]), "A stored config"))
    except (InputError, KeyError):
        return False
    return replace(shape, seq_length=stored["seq_length"], max_positions=stored["max_positions"]) == model.shape


def changes_weights(train: TrainSettings) -> bool:
    keys = (*_SHAPE_KEYS, "vocab_file", "tied_embeddings")
    return any(getattr(train, key) is not None for key in keys if not key.endswith("seq_length"))


def size_name_of(preset: str, train: TrainSettings) -> str:
    """Returns the name of the model's results folder within its family's folder."""
    return huggingface.name_of(train.hf_config) if train.hf_config else preset


def usual_batch(model: Model, gpus: int) -> int:
    """Returns a batch of about 0.5M tokens for a small model and 4M for a large one. A toy gets 4 sequences a GPU."""
    parameters = model.num_parameters
    if parameters < 1e7:
        return 4 * gpus
    if batches := shape_of(model).batches:
        return next(batch for below, batch in batches if parameters < below)
    return max(1, (2**19 if parameters < 1e9 else 2**22) // model.seq_length)


def check_shape(shape: Transformer) -> None:
    if shape.num_layers > MOST_LAYERS:
        raise InputError(f"num_layers={shape.num_layers} is not allowed: the limit is {MOST_LAYERS:,}.")
    if shape.hidden_size % shape.num_heads and not shape.head_size:
        raise InputError(f"num_heads={shape.num_heads} is not allowed: it must divide hidden_size={shape.hidden_size}.")
    if shape.num_heads % shape.num_kv_heads:
        raise InputError(
            f"num_kv_heads={shape.num_kv_heads} is not allowed: it must divide num_heads={shape.num_heads}."
        )
    if not bool(shape.num_experts) <= shape.experts_per_token <= shape.num_experts:
        allowed = f"it must lie between 1 and num_experts={shape.num_experts}"
        raise InputError(f"experts_per_token={shape.experts_per_token} is not allowed: {allowed}.")


def affordable_parameters(days: float, gpus: int, tflops_per_gpu: float, tokens: float) -> float:
    """Returns the largest size that trains in time, at 8 FLOPs per parameter and token, of which 2 recompute."""
    return days * 86400 * gpus * tflops_per_gpu * 1e12 / (8 * tokens)


def recommended_size(train: TrainSettings, gpus: int) -> float | None:
    """Returns the billions of parameters that train in time, or None if the keys say which model it is."""
    if train.model_size_in_b is not None or train.hf_config or (train.num_layers and train.hidden_size):
        return None
    return affordable_parameters(train.max_training_days, gpus, train.tflops_per_gpu, train.num_tokens_in_b * 1e9) / 1e9


def _size(train: TrainSettings, gpus: int, notes: list[str]) -> float:
    if size := recommended_size(train, gpus):
        notes.append(
            f"Recommended size: {size:.3g}B parameters, the most that {gpus} GPUs at {train.tflops_per_gpu:g} TFLOP/s "
            f"train on {train.num_tokens_in_b:g}B tokens in {train.max_training_days:g} days."
        )
    if size := size or train.model_size_in_b:
        return size * 1e9
    assert train.num_layers and train.hidden_size
    return 12 * train.num_layers * train.hidden_size**2  # only to pick the proportions that are not given


def _shape_from_config(train: TrainSettings, notes: list[str]) -> Transformer:
    if not train.hf_config:
        raise InputError(f"search_config=hf/auto needs {_TRAIN}hf_config: a hub name, a folder or a config.json.")
    return huggingface.read_shape(train.hf_config, train.trust_remote_code, notes)


def _reshaped(shape: Transformer, given: dict[str, int], notes: list[str]) -> Transformer:
    for key, value in given.items():
        if isinstance(shape, Other) and key != "seq_length":
            raise InputError(f"{_TRAIN}{key}={value} is not allowed for {shape.family}: change it in its config.json.")
        if not getattr(shape, key, None):
            lacks = "is no encoder-decoder model" if key == "decoder_seq_length" else "has no experts"
            raise InputError(f"{_TRAIN}{key}={value} is not allowed: {shape.family} {lacks}.")
    if "num_layers" in given:
        shape = shape.with_layers(given["num_layers"])
    shape = shape.with_length(given.get("seq_length", shape.seq_length))
    if shape.max_positions and shape.seq_length > shape.max_positions:
        notes.append(f"The position table is grown from {shape.max_positions:,} rows to {shape.seq_length:,}.")
        shape = replace(shape, max_positions=shape.seq_length)
    changes: dict[str, Any] = _dependent_keys(shape, given) | given
    if "head_dim" in changes:
        changes["head_size"] = changes.pop("head_dim")
    return replace(shape, **changes)


def _with_mtp_and_images(shape: Transformer, train: TrainSettings, notes: list[str]) -> Transformer:
    """Applies the keys mtp_layers and image_tokens."""
    if train.mtp_layers is not None and train.mtp_layers != shape.mtp_layers:
        if isinstance(shape, Other) or not isinstance(shape, LlamaLike):
            raise InputError(f"{_TRAIN}mtp_layers={train.mtp_layers} is not allowed for {shape.family}.")
        shape = replace(shape, mtp_layers=train.mtp_layers)
    if tokens := train.image_tokens:
        if not shape.vision:
            raise InputError(f"{_TRAIN}image_tokens={tokens} is not allowed: this {shape.family} has no vision tower.")
        if tokens > shape.seq_length:
            allowed = f"they are part of the sequence, so they cannot exceed the seq_length of {shape.seq_length}"
            raise InputError(f"{_TRAIN}image_tokens={tokens} is not allowed: {allowed}.")
        return replace(shape, image_tokens=tokens)
    if shape.vision and tokens is None:
        notes.append(
            "Samples are taken to be text alone, so the vision tower takes memory but no time. "
            "Set image_tokens to the number of a sample's tokens that come from images."
        )
    return shape


def _dependent_keys(shape: Transformer, given: dict[str, int]) -> dict[str, int | None]:
    """Keeps a shape's proportions where the user changed what they depend on."""
    if "hidden_size" not in given and "num_heads" not in given:
        return {}
    hidden = given.get("hidden_size", shape.hidden_size)
    heads = given.get("num_heads") or min(
        divisors(hidden), key=lambda count: abs(math.log(hidden / count / given.get("head_dim", shape.head_dim)))
    )
    grouped = shape.num_kv_heads < shape.num_heads
    return {
        **shape.widths_for(hidden),
        "num_heads": heads,
        "head_size": shape.head_size_for(hidden, heads),
        "num_kv_heads": math.gcd(heads, shape.num_kv_heads) if grouped else heads,
    }
