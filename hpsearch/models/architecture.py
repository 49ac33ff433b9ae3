"""A model as a list of blocks, and the counts that follow from it."""

from dataclasses import dataclass

from hpsearch.core.trainer import Trainer
from hpsearch.models.blocks import Block, Embedding, Head
from hpsearch.models.operations import FlashAttention, Matmul, Slice

_WHOLE_SEQUENCE = Slice(trainer=Trainer(name="plain"))


@dataclass(frozen=True, kw_only=True)
class Architecture:
    embedding: Embedding
    layer: tuple[Block, ...]
    num_layers: int
    before_head: tuple[Block, ...]
    head: Head
    tied: bool

    @property
    def num_parameters(self) -> int:
        """A tied head counts once."""
        blocks = self._blocks[:-1] if self.tied else self._blocks
        return round(sum(count * block.parameters(_WHOLE_SEQUENCE) for count, block in blocks))

    @property
    def flops_per_sequence(self) -> float:
        """Model FLOPs, forward and backward: attention in full rather than its causal half, and no recomputation."""
        return 3 * sum(
            count * operation.flops
            for count, block in self._blocks
            for operation in block.operations(_WHOLE_SEQUENCE)
            if isinstance(operation, Matmul | FlashAttention)
        )

    @property
    def head_in_layers(self) -> float:
        """How many layers have as many parameters as the head."""
        return self.head.parameters(_WHOLE_SEQUENCE) / sum(block.parameters(_WHOLE_SEQUENCE) for block in self.layer)

    @property
    def _blocks(self) -> list[tuple[int, Block]]:
        layers = [(self.num_layers, block) for block in self.layer]
        return [(1, self.embedding), *layers, *((1, block) for block in self.before_head), (1, self.head)]
