"""A file per family: its shape from a size, and its list of blocks from a shape."""

from hpsearch.core.job import ModelSpec
from hpsearch.models import gpt3, llama
from hpsearch.models.architecture import Architecture

FAMILIES = {"gpt3": gpt3.FAMILY, "llama": llama.FAMILY}


def architecture_of(model: ModelSpec) -> Architecture:
    return FAMILIES[model.family].architecture(model)
