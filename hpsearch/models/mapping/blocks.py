"""Blocks for the parts of a model that no other block describes exactly."""

from dataclasses import dataclass

from hpsearch.core.operations import Matmul, Operation, Pointwise, Slice
from hpsearch.core.profile import Profile
from hpsearch.models.blocks import Block, Embedding, Weights

Matrices = tuple[tuple[int, int], ...]  # the outputs and inputs of each matrix


@dataclass(frozen=True, kw_only=True)
class Unmapped(Weights):
    """The unrecognised part of a layer. It is replicated on every rank, and every token passes through its matrices."""

    matrices: Matrices = ()
    without_tp: str | None = None  # why TP cannot split its layer
    without_cp: str | None = None

    def tp_refusal(self, tp: int, profile: Profile) -> str | None:
        return f"tensor parallelism is not searched, because {self.without_tp}" if tp > 1 and self.without_tp else None

    def cp_refusal(self, cp: int, tp: int, flash_attention: bool) -> str | None:
        return f"context parallelism is not searched, because {self.without_cp}" if self.without_cp else None

    def operations(self, part: Slice) -> list[Operation]:
        return _products(self.matrices, part.residual_tokens(self.length))

    def saved_bytes(self, part: Slice) -> float:
        """Assumes that the output of each matmul is saved."""
        return sum(outputs for outputs, _ in self.matrices) * self.residual_bytes(part) / self.hidden

    def scratch_bytes(self, part: Slice) -> float:
        return 2 * max(map(max, self.matrices), default=0) * self.residual_bytes(part) / self.hidden


@dataclass(frozen=True, kw_only=True)
class Approximated(Block):
    """Attention or a scan of unknown design, modelled as the nearest known block with the actual projections."""

    like: Block
    matrices: Matrices

    def sizes(self) -> dict[str, int]:
        return self.like.sizes()

    def parameters(self, part: Slice) -> float:
        return sum(outputs * inputs for outputs, inputs in self.matrices)

    def operations(self, part: Slice) -> list[Operation]:
        rest = (one for one in self.like.operations(part) if not (isinstance(one, Matmul) and one.role == "layer"))
        return [*_products(self.matrices, part.tokens(self.length)), *rest]

    def saved_bytes(self, part: Slice) -> float:
        return self.like.saved_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return self.like.scratch_bytes(part)

    def constant_bytes(self, part: Slice) -> float:
        return self.like.constant_bytes(part)

    def cache_bytes(self, part: Slice, tokens: float, windowed: bool = True) -> float:
        return self.like.cache_bytes(part, tokens, windowed)


@dataclass(frozen=True, kw_only=True)
class Streams(Block):
    """Mixes several residual streams around a branch. `hidden` is their total width."""

    def parameters(self, part: Slice) -> float:
        return 0

    def operations(self, part: Slice) -> list[Operation]:
        return [Pointwise(self.residual_bytes(part), passes=(5, 8), kernels=(4, 8))]

    def saved_bytes(self, part: Slice) -> float:
        """It saves its input, and the normalised copy from which the mixing weights are computed."""
        return 2 * self.residual_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return 2 * self.residual_bytes(part)


@dataclass(frozen=True, kw_only=True)
class StreamsEmbedding(Embedding):
    """Starts several residual streams, all of which pass from stage to stage."""

    streams: int

    def residual_bytes(self, part: Slice) -> float:
        return self.streams * super().residual_bytes(part)


def _products(matrices: Matrices, tokens: float) -> list[Operation]:
    return [Matmul(tokens, outputs, inputs) for outputs, inputs in matrices]
