"""The base class of every workload's plan: its layouts, best first, each with an estimate or a reason to reject it."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.objective import Objective
from hpsearch.core.profile import Profile
from hpsearch.core.result import Candidate, memory_verdict
from hpsearch.core.space import Space
from hpsearch.core.trial import Status

_ORDER = (Status.OK, Status.OOM, Status.INVALID)


class Plan(ABC):
    def __init__(self, job: Job, profile: Profile, space: Space, objective: Objective) -> None:
        self.job, self.profile, self.space, self.objective = job, profile, space, objective
        self.capacity = job.hardware.device.memory_bytes
        self.memory_limit = self.capacity * (1 - space.memory_headroom)
        self._estimates: dict[Layout, Estimate] = {}

    @abstractmethod
    def offers(self, layout: Layout) -> bool:
        """Whether the layout is valid and in the search space, so that a stored trial of it counts."""

    @abstractmethod
    def _rows(self) -> Iterable[Candidate]: ...

    @abstractmethod
    def _estimate(self, layout: Layout) -> Estimate: ...

    @cached_property
    def is_pruned(self) -> bool:
        """Whether the candidates leave out layouts that cannot be among the best."""
        return False

    def variant_of(self, layout: Layout) -> Layout:
        """A key for near-identical layouts. A predicted ranking keeps only the best layout for each key."""
        return layout

    def choice_of(self, layout: Layout) -> Layout:
        """A key that is shared by the layouts that a user would see as variants of one choice."""
        return layout

    def different_first(self, ranked: Iterable[Layout], count: int | None) -> list[Layout]:
        """Keeps `count` layouts in order: the best of each choice, and other variants only if the choices run out."""
        variants, choices = dict[Layout, Layout](), dict[Layout, Layout]()
        for layout in ranked:
            variants.setdefault(self.variant_of(layout), layout)
            choices.setdefault(self.choice_of(layout), layout)
            if len(choices) == count:
                break
        kept = set(list(dict.fromkeys([*choices.values(), *variants.values()]))[:count])
        return [layout for layout in variants.values() if layout in kept]

    def imbalance_bytes(self, layout: Layout) -> float:
        """The memory that uneven routing adds to a trial's peak, since trials route tokens evenly over the experts."""
        return 0

    def estimate(self, layout: Layout) -> Estimate:
        if layout not in self._estimates:
            self._estimates[layout] = self._estimate(layout)
        return self._estimates[layout]

    def memory_verdict(self, peak: float) -> tuple[Status, str]:
        return memory_verdict(peak, self.capacity, self.space.memory_headroom)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """All layouts: first those that fit, best first; then those that do not fit; then the invalid ones."""

        def place(row: Candidate) -> tuple[int, float]:
            cost = self.objective.cost(row.layout, row.estimate.step_time) if row.estimate else 0
            return _ORDER.index(row.status), cost

        with without_collection():
            return sorted(self._rows(), key=place)

    @property
    def fitting(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.status is Status.OK]

    def _judge(self, layout: Layout, names_stage: bool = False) -> Candidate:
        estimate = self.estimate(layout)
        status, reason = self.memory_verdict(estimate.memory.total)
        if status is Status.OK:
            return Candidate(layout, status, estimate=estimate)
        return Candidate(layout, Status.OOM, f"stage {estimate.fullest_stage} " * names_stage + reason, estimate)


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses garbage collection. A plan keeps nearly all its objects, so collecting wastes a sixth of its time."""
    with ExitStack() as later:
        if gc.isenabled():
            gc.disable()
            later.callback(gc.enable)
        yield
