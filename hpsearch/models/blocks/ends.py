"""Small models attached to a large one: a vision tower before its first layer, and multi-token prediction after."""

from abc import abstractmethod
from dataclasses import dataclass, replace

from hpsearch.core.block import Block
from hpsearch.core.operations import Operation, Slice
from hpsearch.core.tables import Head


@dataclass(frozen=True, kw_only=True)
class _Stack(Block):
    @abstractmethod
    def _held(self, part: Slice) -> list[tuple[Block, Slice]]:
        """The blocks whose parameters it holds, each with one rank's slice of it."""

    def _running(self, part: Slice) -> list[tuple[Block, Slice]]:
        return self._held(part)

    def parameters(self, part: Slice) -> float:
        return sum(block.parameters(own) for block, own in self._held(part))

    def expert_parameters(self, part: Slice) -> float:
        return sum(block.expert_parameters(own) for block, own in self._held(part))

    def operations(self, part: Slice) -> list[Operation]:
        return [operation for block, own in self._running(part) for operation in block.operations(own)]

    def saved_bytes(self, part: Slice) -> float:
        return sum(block.saved_bytes(own) for block, own in self._running(part))

    def scratch_bytes(self, part: Slice) -> float:
        return max((block.scratch_bytes(own) for block, own in self._running(part)), default=0)


@dataclass(frozen=True, kw_only=True)
class VisionTower(_Stack):
    """Its blocks have the length of one image. TP splits the blocks whose sizes it divides, and CP splits none."""

    blocks: tuple[Block, ...]
    images: int  # per sample

    def _held(self, part: Slice) -> list[tuple[Block, Slice]]:
        split = replace(part, mbs=part.mbs * self.images, cp=1, sequence_parallel=False)
        whole = replace(split, tp=1)
        return [(block, whole if block.tp_refusal(part.tp, part.profile) else split) for block in self.blocks]

    def _running(self, part: Slice) -> list[tuple[Block, Slice]]:
        return self._held(part) if self.images else []


@dataclass(frozen=True, kw_only=True)
class Prediction(_Stack):
    """Predicts one extra token from the last hidden state and the next token's embedding, with the model's head."""

    joining: tuple[Block, ...]  # a norm for each of the two inputs, and a projection of their concatenation
    layer: tuple[Block, ...]
    norm: Block
    head: Head

    def _held(self, part: Slice) -> list[tuple[Block, Slice]]:
        return [(block, part) for block in (*self.joining, *self.layer, self.norm)]

    def _running(self, part: Slice) -> list[tuple[Block, Slice]]:
        return [*self._held(part), (self.head, part)]
