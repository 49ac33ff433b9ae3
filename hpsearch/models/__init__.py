"""A file per family: its shape from a size, and its list of blocks from a shape."""

from hpsearch.core.job import ModelSpec
from hpsearch.models import bert, gpt3, llama, t5
from hpsearch.models.architecture import Architecture

FAMILIES = {"gpt3": gpt3.FAMILY, "llama": llama.FAMILY, "bert": bert.FAMILY, "t5": t5.FAMILY, "mt5": t5.MULTILINGUAL}
SEARCHABLE = ("gpt3", "llama")  # the worker can train these; the others can only be predicted


def architecture_of(model: ModelSpec) -> Architecture:
    return FAMILIES[model.family].architecture(model)
