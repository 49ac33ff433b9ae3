"""Which model a search is for."""

import math
from dataclasses import replace
from typing import Any

from hpsearch.config.settings import MOST_LAYERS, TrainSettings
from hpsearch.core.errors import InputError
from hpsearch.core.job import ModelSpec
from hpsearch.models import FAMILIES, architecture_of
from hpsearch.models.family import affordable_parameters
from hpsearch.plan.space import divisors

_SHAPE_KEYS = ("num_layers", "hidden_size", "ffn_hidden_size", "num_heads", "num_kv_heads", "vocab_size", "seq_length")


def resolve_model(family: str, train: TrainSettings, gpus: int, notes: list[str]) -> ModelSpec:
    """The size gives a shape, and each key of the shape that is set replaces its part of it."""
    given = {key: value for key in _SHAPE_KEYS if (value := getattr(train, key)) is not None}
    if train.model_size_in_b is not None:
        parameters = train.model_size_in_b * 1e9
    elif train.num_layers and train.hidden_size:
        parameters = 12 * train.num_layers * train.hidden_size**2  # only to pick the proportions that are not given
    else:
        days, tokens = train.max_training_days, train.num_tokens_in_b
        parameters = affordable_parameters(days, gpus, train.tflops_per_gpu, tokens * 1e9)
        notes.append(
            f"Recommended size: {parameters / 1e9:.3g}B parameters, the most that {gpus} GPUs at "
            f"{train.tflops_per_gpu:g} TFLOP/s train on {tokens:g}B tokens in {days:g} days."
        )
    shape = FAMILIES[family].shape_of_size(parameters)
    changes: dict[str, Any] = _dependent_keys(shape, given) | given
    model = replace(shape, **changes)
    check_shape(model)
    if problem := FAMILIES[family].shape_problem(model):
        raise InputError(problem)
    actual = architecture_of(model).num_parameters
    if train.model_size_in_b is not None and not 0.85 < actual / parameters < 1.15:
        notes.append(f"This shape has {actual / 1e9:.3g}B parameters, not model_size_in_b={train.model_size_in_b:g}.")
    return model


def size_name_of(preset: str, train: TrainSettings) -> str:
    """The model's folder under its family's."""
    return preset


def usual_batch(model: ModelSpec, gpus: int) -> int:
    """About half a million tokens for a small model and four million for a large one. A toy's follows the machine."""
    parameters = architecture_of(model).num_parameters
    if parameters < 1e7:
        return 4 * gpus
    return max(1, (2**19 if parameters < 1e9 else 2**22) // model.seq_length)


def check_shape(model: ModelSpec) -> None:
    if model.num_layers > MOST_LAYERS:
        raise InputError(f"num_layers={model.num_layers} is not allowed: the limit is {MOST_LAYERS:,}.")
    if model.hidden_size % model.num_heads:
        raise InputError(f"num_heads={model.num_heads} is not allowed: it must divide hidden_size={model.hidden_size}.")
    if model.num_heads % model.num_kv_heads:
        raise InputError(
            f"num_kv_heads={model.num_kv_heads} is not allowed: it must divide num_heads={model.num_heads}."
        )


def _dependent_keys(shape: ModelSpec, given: dict[str, int]) -> dict[str, int]:
    """Keeps a shape's proportions where the user changed what they depend on."""
    hidden = given.get("hidden_size", shape.hidden_size)
    heads = given.get("num_heads") or min(
        divisors(hidden), key=lambda count: abs(math.log(hidden / count / shape.head_dim))
    )
    grouped = shape.num_kv_heads < shape.num_heads
    return {
        "ffn_hidden_size": hidden * shape.ffn_hidden_size // shape.hidden_size,
        "num_heads": heads,
        "num_kv_heads": math.gcd(heads, shape.num_kv_heads) if grouped else heads,
    }
