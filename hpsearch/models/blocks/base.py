"""What the blocks on the residual stream have in common."""

from dataclasses import dataclass

from hpsearch.core.block import Block
from hpsearch.core.operations import Operation, Pointwise, Slice


@dataclass(frozen=True, kw_only=True)
class Branch(Block):
    """A block whose output is added to the residual stream."""

    bias: bool
    dropout: bool

    def _sequence_refusal(self, cp: int) -> str | None:
        """CP gives each rank two chunks of the sequence, which balances the work under a causal mask."""
        if self.length % (2 * cp):
            return f"2 x CP = {2 * cp} does not divide the sequence length {self.length}"
        return None

    def _drops(self, part: Slice) -> bool:
        return self.dropout and part.profile.dropout

    def _rejoin(self, part: Slice) -> list[Operation]:
        return [*self._leave_tensor_parallel(part), self._residual_sum(part)]

    def _residual_sum(self, part: Slice) -> Pointwise:
        mask = 1 / part.element_bytes if self._drops(part) else 0
        passes = (3 + mask, 3 + self.bias + (2 + mask if mask else 0))
        return Pointwise(self.residual_bytes(part), passes, kernels=(1, 1 + self.bias + bool(mask)))

    def _mask_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) / part.element_bytes if self._drops(part) else 0
