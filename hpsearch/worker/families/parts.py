"""A transformers model in the pieces that sharding and pipelining work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

# Gives the keyword arguments of every layer, from the hidden states and the positions of the whole sequence.
LayerArguments = Callable[[torch.Tensor, torch.Tensor], dict[str, Any]]


@dataclass(frozen=True)
class LayerPlan:
    """Names of a layer's submodules, by the part that they play in tensor parallelism."""

    norms: tuple[str, ...]
    blocks: tuple[str, ...]  # need the whole sequence as their input
    columns: tuple[str, ...]
    rows: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Parts:
    embedding: nn.Module
    positions: nn.Module | None = None
    layers: list[nn.Module]
    norm: nn.Module
    head: nn.Module
    plan: LayerPlan
    layer_arguments: Callable[[torch.device], LayerArguments]
