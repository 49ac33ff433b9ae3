"""What the families with rotary positions share, sliding windows included."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.attention import causal_mask
from hpsearch.worker.chunk import Chunk, Span


class RotaryChunk(Chunk):
    rotary_path: ClassVar[str]

    def __init__(self, whole: PreTrainedModel, spec: TrialSpec, span: Span, device: torch.device) -> None:
        super().__init__(whole, spec, span, device)
        # Built anew for its values, and kept as a function, which giving memory to the chunk does not touch.
        self.rotary = type(whole.get_submodule(self.rotary_path))(whole.config).to(device).forward
        self._masks: dict[int | None, Tensor | None] = {None: None}

    def layer_arguments(self, hidden: Tensor) -> list[dict[str, Any]]:
        """A lone token needs no mask, since a cache shows it only its window."""
        length = len(self.places)
        windows = [self.spec.model.window_of(number) if length > 1 else None for number in self.span.layers]
        for window in set(windows) - set(self._masks):
            self._masks[window] = causal_mask(length, window, hidden)
        return [
            {"position_embeddings": angles, "attention_mask": self._masks[window]}
            for angles, window in zip(self.angles(hidden), windows, strict=True)
        ]

    def angles(self, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Their cosines and sines, for each layer."""
        return [self.rotary(hidden, self.positions())] * len(self.span.layers)
