"""Runs any causal LM that transformers can build, unsplit and with its own code. Only its layers are identified."""

from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, masking_utils

from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.chunk import Chunk, Span, loss_of
from hpsearch.worker.stock import stack_of


class WholeChunk(Chunk):
    def __init__(self, whole: PreTrainedModel, spec: TrialSpec, span: Span, device: torch.device) -> None:
        if not (span.first and span.last):
            raise ValueError(
                f"{spec.model.family} cannot be split into pipeline stages or profiled in parts: "
                "use trials.mode=trace or full"
            )
        nn.Module.__init__(self)
        self.spec, self.span, self.device, self.whole = spec, span, device, whole
        self.layer_paths = {number: f"whole.{stack_of(whole)}.{number}" for number in span.layers}

    @property
    def tables(self) -> list[nn.Module]:
        """No table is its own FSDP unit, since unknown code may read its weight from outside."""
        return []

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        # Sequences are never packed. A trace could not tell, and would build the mask that a real step leaves out.
        with patch.object(masking_utils, "find_packed_sequence_indices", lambda positions: None):
            return loss_of(self.whole(input_ids=inputs, use_cache=False).logits, labels)
