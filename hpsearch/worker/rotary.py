"""The chunk of a model with rotary positions, and with sliding windows if it has them."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.attention import causal_mask
from hpsearch.worker.chunk import Chunk, Span


class RotaryChunk(Chunk):
    def __init__(self, whole: PreTrainedModel, spec: TrialSpec, span: Span, device: torch.device) -> None:
        super().__init__(whole, spec, span, device)
        assert self.paths.rotary
        # Rebuilt to get real values, and kept as a function so that materializing the chunk does not reset them.
        self.rotary = type(whole.get_submodule(self.paths.rotary))(whole.config).to(device).forward
        is_by_type = "layer_type" in inspect.signature(self.rotary).parameters
        self._layer_types = [(whole.config.layer_types[number],) if is_by_type else () for number in span.layers]
        self._masks: dict[int | None, Tensor | None] = {None: None}

    def layer_arguments(self, hidden: Tensor) -> list[dict[str, Any]]:
        """A single token needs no mask, since the cache returns only its window."""
        length = len(self.places)
        windows = [self.spec.model.window_of(number) if length > 1 else None for number in self.span.layers]
        for window in set(windows) - set(self._masks):
            self._masks[window] = causal_mask(length, window, hidden)
        return [
            {"position_embeddings": angles, "attention_mask": self._masks[window]}
            for angles, window in zip(self.angles(hidden), windows, strict=True)
        ]

    def angles(self, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns the rotary cosines and sines for each layer.

        Some models have different angles for each type of layer.
        """
        angles = {name: self.rotary(hidden, self.positions(), *name) for name in dict.fromkeys(self._layer_types)}
        return [angles[name] for name in self._layer_types]
