"""The embedding and the head."""

import math
from dataclasses import dataclass

from hpsearch.core.block import Block
from hpsearch.core.operations import Exchange, Matmul, Operation, Pointwise, Slice


@dataclass(frozen=True, kw_only=True)
class Table(Block):
    """A block with one row for each vocabulary entry, split over the tensor-parallel ranks."""

    vocab: int
    width: int | None = None  # the width of a row, if it differs from the hidden size

    def rows(self, part: Slice) -> int:
        multiple = part.profile.vocab_multiple
        return math.ceil(self.vocab / part.tp / multiple) * multiple

    def parameters(self, part: Slice) -> float:
        return self.rows(part) * (self.width or self.hidden)


@dataclass(frozen=True, kw_only=True)
class Embedding(Table):
    scale: float = 1  # multiplies the embeddings after the lookup
    positions: int = 0  # rows of a learned position table
    position_offset: int = 0  # the row of the first position
    max_positions: int | None = None  # the longest sequence that the model supports, if its config says

    def parameters(self, part: Slice) -> float:
        return super().parameters(part) + self.positions * self.hidden / part.tp

    def operations(self, part: Slice) -> list[Operation]:
        lookup = Pointwise(self.gathered_bytes(part), passes=(5, 4) if self.positions else (2, 2), kernels=(4, 8))
        dense_gradient = Pointwise(self.parameters(part) * part.element_bytes, passes=(0, 1), kernels=(0, 1))
        return [lookup, dense_gradient, *self._leave_tensor_parallel(part)]

    def saved_bytes(self, part: Slice) -> float:
        return 0

    def scratch_bytes(self, part: Slice) -> float:
        return self.gathered_bytes(part)


@dataclass(frozen=True, kw_only=True)
class Head(Table):
    """The projection to the vocabulary, with the loss."""

    bias: bool = False
    input_scale: float = 1
    cap: float | None = None  # a soft limit on the logits, through tanh

    def parameters(self, part: Slice) -> float:
        return self.shared_parameters(part) + self.bias * self.rows(part)

    def shared_parameters(self, part: Slice) -> float:
        """The parameters that the head shares with a tied embedding."""
        return super().parameters(part)

    def logits(self, part: Slice) -> float:
        return part.tokens(self.length) * self.rows(part)

    def operations(self, part: Slice) -> list[Operation]:
        half = part.profile.loss_traffic_bytes / 2
        operations = [
            *self._enter_tensor_parallel(part),
            Matmul(part.tokens(self.length), self.rows(part), self.hidden, role="head"),
            Pointwise(self.logits(part), passes=(half, half), kernels=(8, 6)),
        ]
        if self.cap:
            operations.append(Pointwise(self.logits(part) * part.element_bytes, (6, 7), (3, 3)))
        if part.tp > 1:  # each row's maximum, sum and target
            operations.append(Exchange("tp", 4 * part.tokens(self.length), ("all_reduce",) * 3, ()))
        return operations

    def saved_bytes(self, part: Slice) -> float:
        per_logit = part.profile.loss_saved_bytes + bool(self.cap) * part.element_bytes
        return self._saved_input_bytes(part) / part.input_share + self.logits(part) * per_logit

    def scratch_bytes(self, part: Slice) -> float:
        profile = part.profile
        peak = profile.sharded_loss_peak_bytes if part.tp > 1 else profile.loss_peak_bytes
        return self.logits(part) * max(peak - profile.loss_saved_bytes, 0)
