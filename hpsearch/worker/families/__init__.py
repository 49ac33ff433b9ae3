"""A file per family: how to build its transformers model and take it apart."""

from collections.abc import Callable

from hpsearch.core.job import ModelSpec
from hpsearch.worker.families import gpt3, llama
from hpsearch.worker.families.parts import Parts

_FAMILIES: dict[str, Callable[[ModelSpec, int], Parts]] = {"gpt3": gpt3.build, "llama": llama.build}


def build_parts(model: ModelSpec, tp: int) -> Parts:
    return _FAMILIES[model.family](model, tp)
