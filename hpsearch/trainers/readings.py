"""Matches the losses and memory that a trainer prints to their steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

_LAG = 0.25  # the share of a run by which readings may lag its steps; some may also come before the first step


def worst_loss(losses: Sequence[float]) -> float:
    """Returns the first loss, unless another rank or micro-batch had one that was not finite."""
    return next(filterfalse(math.isfinite, losses), losses[0])


def fullest(nodes: Sequence[Mapping[int, float]]) -> dict[int, float]:
    """Returns the highest memory of any node, by step.

    A node's reading holds until its next, so a missed step shows no dip.
    """
    latest, by_step = dict[int, float](), {}
    for index in range(max((max(readings) for readings in nodes if readings), default=-1) + 1):
        latest |= {node: readings[index] for node, readings in enumerate(nodes) if index in readings}
        if latest:
            by_step[index] = max(latest.values())
    return by_step


@dataclass
class Readings:
    """The readings of one kind from one node. A step is identified by its index in the run."""

    worst: Callable[[Sequence[float]], float]
    most_waiting: int
    by_step: dict[int, float] = field(default_factory=dict)
    waiting: list[float] = field(default_factory=list)  # readings whose step line has not been printed yet
    _come_first: bool | None = None

    def between_steps(self, values: Sequence[float], latest: int | None) -> None:
        """Records readings between step lines.

        The first shows whether this trainer prints them before a step or after.
        """
        if not values:
            return
        if self._come_first is None:
            self._come_first = latest is None
        if latest is None or self._come_first:
            self.waiting += values
            if beyond := self.waiting[self.most_waiting :]:
                self.waiting[self.most_waiting :] = [self.worst(beyond)]
        else:
            self._put(latest, values)

    def at_step(self, index: int, on_its_line: Sequence[float]) -> None:
        self._put(index, [*on_its_line, *self.waiting])
        self.waiting = []

    def over(self, steps: int) -> dict[int, float]:
        """Returns the readings by step. A node that prints no steps may still print readings, once or more per step."""
        if self.by_step or not (each := int(len(self.waiting) / steps + _LAG)):
            return self.by_step
        groups = (self.waiting[start : start + each] for start in range(0, len(self.waiting), each))
        return dict(enumerate(map(self.worst, groups)))

    def _put(self, index: int, values: Sequence[float]) -> None:
        if values:
            self.by_step[index] = self.worst([self.by_step[index], *values] if index in self.by_step else values)
