"""A run of consecutive layers: the whole model, or the piece of it that one pipeline stage holds."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from hpsearch.core.layout import Layout
from hpsearch.worker.families.parts import Parts


class Chunk(nn.Module):
    """The first chunk takes token ids, and the last returns the loss. Between chunks pass hidden states."""

    def __init__(self, parts: Parts, layout: Layout, index: int, device: torch.device) -> None:
        super().__init__()
        self.index = index
        first, last = index == 0, index == len(layout.stage_layers) - 1
        start = sum(layout.stage_layers[:index])
        numbers = range(start, start + layout.stage_layers[index])
        self.embedding = parts.embedding if first else None
        self.positions = parts.positions if first else None
        self.layers = nn.ModuleDict({str(number): parts.layers[number] for number in numbers})
        self.norm = parts.norm if last else None
        self.head = parts.head if last else None
        self._layer_arguments = parts.layer_arguments(device)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(labels.shape[1], device=labels.device).unsqueeze(0)
        hidden: torch.Tensor = inputs if self.embedding is None else self.embedding(inputs)
        if self.positions is not None:
            hidden = hidden + self.positions(positions.expand_as(labels))
        # With no mask, attention is causal and takes the flash kernel.
        arguments = self._layer_arguments(hidden, positions)
        for layer in self.layers.values():
            hidden = layer(hidden, **arguments)
        if self.norm is None or self.head is None:
            return hidden
        loss = functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, -2).float(), labels.flatten())
        return local(loss)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, which may be sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
