"""Small blocks that are replicated on every TP rank."""

from dataclasses import dataclass

from hpsearch.core.block import Block
from hpsearch.core.operations import Matmul, Operation, Pointwise, Slice


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    rms: bool
    eps: float | None = None  # None means the trainer's default
    saves_wide: bool = False  # unfused, it saves as much as two fp32 copies: it scales in fp32, or keeps its input
    shares_input: bool = False  # another norm has the same input, and already saves it
    learned: bool = True  # it has a weight
    zero_centered: bool = False  # it scales by one plus its weight

    def parameters(self, part: Slice) -> float:
        return self.learned * self.hidden * (1 if self.rms else 2)

    def operations(self, part: Slice) -> list[Operation]:
        if self._is_spelled_out(part):
            return [Pointwise(self._fp32_bytes(part), passes=(9, 20), kernels=(8, 14))]
        return [Pointwise(self.residual_bytes(part), passes=(2, 5), kernels=(1, 3))]

    def saved_bytes(self, part: Slice) -> float:
        if not self._is_spelled_out(part):
            return 0 if self.shares_input else self.residual_bytes(part)
        scaled = self._fp32_bytes(part) if self.saves_wide else self.residual_bytes(part)
        return self._fp32_bytes(part) + self.learned * scaled

    def scratch_bytes(self, part: Slice) -> float:
        return 5 * self._fp32_bytes(part) if self._is_spelled_out(part) else 2 * self.residual_bytes(part)

    def _is_spelled_out(self, part: Slice) -> bool:
        """Whether it is an unfused RMSNorm, which runs as a chain of fp32 operations."""
        return self.rms and "rms_norm" not in part.profile.fused

    def _fp32_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) * 4 / part.element_bytes


@dataclass(frozen=True, kw_only=True)
class Weights(Block):
    """Parameters that are replicated on every rank, and that take no time to use."""

    count: float

    def parameters(self, part: Slice) -> float:
        return self.count

    def operations(self, part: Slice) -> list[Operation]:
        return []

    def saved_bytes(self, part: Slice) -> float:
        return 0

    def scratch_bytes(self, part: Slice) -> float:
        return 0


@dataclass(frozen=True, kw_only=True)
class Dense(Block):
    """A projection that TP does not split."""

    outputs: int
    activated: bool = False  # it has a bias and a nonlinearity

    def parameters(self, part: Slice) -> float:
        return (self.hidden + self.activated) * self.outputs

    def operations(self, part: Slice) -> list[Operation]:
        product = Matmul(part.residual_tokens(self.length), self.outputs, self.hidden, role="head")
        return [product, *[Pointwise(self._output_bytes(part), (2, 4), (1, 2))] * self.activated]

    def saved_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) + self.activated * self._output_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) + self._output_bytes(part)

    def _output_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) * self.outputs / self.hidden
