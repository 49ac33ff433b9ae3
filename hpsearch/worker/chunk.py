"""A run of consecutive layers: the whole model, or the piece of it that one pipeline stage holds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PreTrainedModel

from hpsearch.core.model import Model
from hpsearch.core.protocol import TrialSpec
from hpsearch.models.transformer import shape_of

Streams = tuple[Tensor, ...]  # what passes from layer to layer; for most models, only the hidden states


@dataclass(frozen=True)
class Span:
    """Which part of a model a chunk is."""

    index: int
    layers: range
    first: bool
    last: bool

    @staticmethod
    def of(stage_layers: tuple[int, ...], index: int) -> "Span":
        start = sum(stage_layers[:index])
        return Span(index, range(start, start + stage_layers[index]), index == 0, index == len(stage_layers) - 1)


class Chunk(nn.Module):
    """The first chunk takes token ids, and the last returns the loss. One tensor passes between chunks.

    The model's architecture says where transformers keeps each part, and a chunk keeps its parts under those names.
    """

    @staticmethod
    def prepare(whole: Any) -> None:
        """Changes the whole model, before chunks take their parts from it."""

    @staticmethod
    def layer_path(model: Model, number: int) -> str:
        return f"{shape_of(model).modules.stack}.{number}"

    def __init__(self, whole: PreTrainedModel, spec: TrialSpec, span: Span, device: torch.device) -> None:
        super().__init__()
        self.spec, self.span, self.device, self.paths = spec, span, device, shape_of(spec.model).modules
        self.places = range(spec.model.lengths[-1])  # the positions of the current tokens in their sequence
        self.layer_paths = {number: self.layer_path(spec.model, number) for number in span.layers}
        present = {name for name, _ in whole.named_modules(remove_duplicate=False)}
        self.tokenwise_paths = [path for path in self.tokenwise() if path in present]
        for path in self.held_paths():
            self._graft(path, whole.get_submodule(path))

    def tokenwise(self) -> list[str]:
        """Returns the paths of the modules outside the layers that work token by token."""
        paths = self.paths
        entry = (*paths.before_positions, *filter(None, [paths.token_types]), *paths.after_positions)
        return [*entry * self.span.first, *paths.before_head * self.span.last]

    def held_paths(self) -> list[str]:
        tables = [self.paths.embedding, *filter(None, [self.paths.positions])] * self.span.first
        return [*tables, *self.layer_paths.values(), *self.tokenwise_paths, *[self.paths.head] * self.span.last]

    def by_head_paths(self) -> list[str]:
        """Returns the paths of the tables that have a column for each attention head."""
        return []

    @property
    def layers(self) -> list[nn.Module]:
        return [self.get_submodule(path) for path in self.layer_paths.values()]

    @property
    def tables(self) -> list[nn.Module]:
        """The embedding and the head, if this chunk holds them."""
        paths = [self.paths.embedding] * self.span.first + [self.paths.head] * self.span.last
        return [self.get_submodule(path) for path in paths]

    def stream_shapes(self) -> list[tuple[int, ...]]:
        """Returns the streams' shapes on one rank.

        Under TP, tokens are rows of one matrix, so collectives need no copies.
        """
        layout, hidden = self.spec.layout, self.spec.model.hidden_size
        if layout.tp == 1:
            return [(layout.mbs, length, hidden) for length in self.spec.model.lengths]
        parts = layout.tp if layout.sequence_parallel else 1
        return [(layout.mbs * length // parts, hidden) for length in self.spec.model.lengths]

    @property
    def boundary_shape(self) -> tuple[int, ...]:
        shapes = self.stream_shapes()
        return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        streams = self.run_layers(self.embed(inputs, labels) if self.span.first else self._unpacked(inputs))
        if self.span.last:
            return loss_of(self.logits(streams), labels)
        return streams[0] if len(streams) == 1 else torch.cat([stream.flatten() for stream in streams])

    def embed(self, tokens: Tensor, labels: Tensor) -> Streams:
        paths, embedding = self.paths, self.spec.model.embedding
        hidden = _scaled(self.through([paths.embedding], tokens), embedding.scale)
        hidden = self.through_present(paths.before_positions, hidden)
        if paths.positions:
            hidden = hidden + self.through(
                [paths.positions], (self.positions() + embedding.position_offset).expand_as(tokens)
            )
        if paths.token_types:  # every token has type 0
            hidden = hidden + self.through([paths.token_types], hidden.new_zeros(hidden.shape[:-1], dtype=torch.long))
        return (self.through_present(paths.after_positions, hidden),)

    def embed_prompts(self, tokens: Tensor) -> Streams:
        return self.embed(tokens, tokens)

    def embed_next(self, tokens: Tensor) -> Streams:
        """Embeds the tokens that have just been generated."""
        return self.embed_prompts(tokens)

    def generation_shapes(self, rows: int, prompt_tokens: int) -> list[tuple[int, ...]]:
        """Returns the streams' shapes during generation. Only the first pass carries the prompt."""
        return [(rows, len(self.places), self.spec.model.hidden_size)]

    def run_layers(self, streams: Streams, **cache: object) -> Streams:
        (hidden,) = streams
        for layer, arguments in zip(self.layers, self.layer_arguments(hidden), strict=True):
            hidden = layer(hidden, **arguments, **cache)
        return (hidden,)

    def layer_arguments(self, hidden: Tensor) -> list[dict[str, Any]]:
        """Returns the keyword arguments for each layer. Without a mask, attention uses the flash kernel."""
        return [{}] * len(self.span.layers)

    def logits(self, streams: Streams) -> Tensor:
        head = self.spec.model.head
        hidden = _scaled(self.through_present(self.paths.before_head, streams[0]), head.input_scale)
        logits = self.through([self.paths.head], hidden)
        return logits if head.cap is None else (logits / head.cap).tanh() * head.cap

    def positions(self) -> Tensor:
        return torch.arange(self.places.start, self.places.stop, device=self.device).unsqueeze(0)

    def through(self, paths: Iterable[str], value: Tensor) -> Tensor:
        for path in paths:
            value = self.get_submodule(path)(value)
        return value

    def through_present(self, paths: Iterable[str], value: Tensor) -> Tensor:
        return self.through((path for path in paths if path in self.tokenwise_paths), value)

    def _unpacked(self, boundary: Tensor) -> Streams:
        shapes = self.stream_shapes()
        if len(shapes) == 1:
            return (boundary,)
        parts = boundary.split([math.prod(shape) for shape in shapes])
        return tuple(part.view(shape) for part, shape in zip(parts, shapes, strict=True))

    def _graft(self, path: str, module: nn.Module) -> None:
        *branches, name = path.split(".")
        parent: nn.Module = self
        for branch in branches:
            if not hasattr(parent, branch):
                parent.add_module(branch, nn.Module())
            parent = parent.get_submodule(branch)
        parent.add_module(name, module)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.flatten(0, -2).float()  # reusing the name frees the 16-bit logits
    return local(functional.cross_entropy(logits, labels.flatten()))


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor, which may be sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
