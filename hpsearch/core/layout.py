"""A layout: one way to distribute a job over its GPUs."""

from dataclasses import dataclass
from typing import Any

from hpsearch.core.extra_knobs import in_a_name
from hpsearch.core.knobs import KNOBS, Knobs, name_of
from hpsearch.core.options import DUALPIPEV, ZBV


@dataclass(frozen=True, order=True, kw_only=True)
class Layout(Knobs):
    """Ranks are ordered by TP, then CP, DP and PP, which keeps the groups that communicate most within a node."""

    sequence_parallel: bool = False
    stage_layers: tuple[int, ...]  # layers in each chunk, in model order
    extras: tuple[tuple[str, str], ...] = ()  # the user's own knobs that differ from their first values
    # These two are for serving under traffic. There, `mbs` is max_num_seqs per rank, and `dp` splits only attention.
    batched_tokens: int = 0  # max_num_batched_tokens
    replicas: int = 1

    def but(self, **changes: Any) -> "Layout":
        """A copy with some fields changed. dataclasses.replace is ten times slower, which is too slow for planning."""
        other, values = object.__new__(type(self)), self.__dict__ | changes
        object.__setattr__(other, "__dict__", values)
        if len(values) > len(self.__dict__):
            raise TypeError(f"A layout has no {', '.join(changes.keys() - self.__dict__.keys())}.")
        return other

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def name(self) -> str:
        return "_".join([name_of(self, KNOBS.values()), *(in_a_name(*extra) for extra in self.extras)])

    def micro_batches(self, global_batch_size: int) -> int:
        """How many micro-batches each data-parallel replica runs in one optimizer step."""
        return global_batch_size // (self.dp * self.mbs)

    def micro_batches_to_fill(self, stage: int = 0) -> int:
        """The micro-batches needed to reach peak memory, when the pipeline is full and every chunk has gradients."""
        return 3 * self.pp if self.vp > 1 else max(self.pp - stage + 1, self.pp)

    @property
    def is_v_shaped(self) -> bool:
        """Whether the model runs down the stages and back up, so that the first stage holds both of its ends."""
        return self.schedule in (ZBV, DUALPIPEV)

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        chunks = self.stage_layers
        return (chunks[stage], chunks[-1 - stage]) if self.is_v_shaped else chunks[stage :: self.pp]
