"""Lower bounds on the work at every micro-batch size, from one very large size, which is the most efficient."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpsearch.cost.pieces import Pieces

ENDLESS = 2**40  # a micro-batch so large that latencies and partly filled tiles are negligible
_PER_SEQUENCE = 0.999 / ENDLESS


class Work(NamedTuple):
    """The seconds of work for one micro-batch."""

    total: float = 0.0  # on all stages together
    busiest: float = 0.0


class Outline:
    """The least time and memory that one sequence costs on one rank."""

    def __init__(self, endless: Pieces, layer_counts: Mapping[int, int]) -> None:
        self.pieces, self._counts, self._layers = endless, layer_counts, sum(layer_counts.values())
        self.saved = _PER_SEQUENCE * min(plain.saved for plain, _ in endless.layers)  # per layer
        self._freed = _PER_SEQUENCE * max(plain.saved - marked.saved for plain, marked in endless.layers)
        self._kept = _PER_SEQUENCE * min(layer.saved for kind in endless.layers for layer in kind)

    def share_recomputed(self, room: float) -> float:
        """The fraction of layers to checkpoint if each has `room` bytes per sequence, or infinity if none is enough."""
        if room >= self.saved:
            return 0
        return (self.saved - room) / self._freed if room >= self._kept else math.inf

    def seconds(self, pp: int, share_recomputed: float = 0) -> tuple[float, float]:
        """The seconds on all stages and on the busiest. With an even split, each recomputes as much as the first."""
        total, layer, again, head = self._seconds
        again *= self._layers // pp * share_recomputed
        return total + pp * again, max(total / pp + again, math.ceil(self._layers / pp) * layer + again, head)

    @cached_property
    def _seconds(self) -> tuple[float, ...]:
        pieces = self.pieces
        layers = [min(plain.seconds, marked.seconds) for plain, marked in pieces.layers]
        total = sum(count * layers[kind] for kind, count in self._counts.items())
        total += pieces.embedding.seconds + pieces.head.seconds
        again = max(min(marked.seconds - plain.seconds for plain, marked in pieces.layers), 0)
        return tuple(_PER_SEQUENCE * seconds for seconds in (total, min(layers), again, pieces.head.seconds))


@dataclass
class LeastWork:
    """A bound on the work of branches that differ only in micro-batch size, with the least recomputation that fits."""

    plain: Outline
    recomputing: Callable[[], Sequence[Outline]]  # with checkpointed layers, and then with each set of modules
    pp: int
    sequences: int  # per replica and step
    room: float  # bytes for the activations of each layer of the first stage; infinite unless the split is even

    def __call__(self, mbs: int) -> Work | None:
        """The least work at this micro-batch size, or None if nothing fits at this size or any larger one."""
        each = self.room / min(self.pp * mbs, self.sequences)
        if (share := self.plain.share_recomputed(each)) == math.inf:
            return None
        ways = [(self._others[0] if share else self.plain).seconds(self.pp, share)]
        ways += [one.seconds(self.pp) for one in (self._others[1:] if share else ()) if one.saved <= each]
        return Work(*(mbs * min(seconds) for seconds in zip(*ways, strict=True)))

    @cached_property
    def _others(self) -> Sequence[Outline]:
        return self.recomputing()
