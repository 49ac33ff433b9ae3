"""The types behind the rows of the output files."""

import math
from dataclasses import dataclass
from functools import cached_property

from hpsearch.core.estimate import Estimate
from hpsearch.core.layout import Layout
from hpsearch.core.objective import Objective
from hpsearch.core.observed import Posterior
from hpsearch.core.traffic import Service
from hpsearch.core.trial import Outcome, Source, Status
from hpsearch.core.units import readable


@dataclass(frozen=True)
class Candidate:
    """A layout that the planner considered. One that breaks a rule has no estimate."""

    layout: Layout
    status: Status
    reason: str = ""
    estimate: Estimate | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdict on one layout, from all of its trials."""

    layout: Layout
    source: Source
    status: Status
    message: str
    step_time: float | None  # measured if the source is `measured`, and otherwise estimated
    time_error: float = 0.0  # the standard error of a measured time
    error_bar: float | None = None  # half the width of the 95% interval; None until some layout has run twice
    runs: int = 1  # the runs that the step time is based on
    trials: int = 1  # all runs, including any that crashed, were too short or were disturbed
    crashes: int = 0
    is_confirmed: bool = False  # it has at least two runs of whole steps, and one of them was long
    least_cost: float = 0.0  # a floor on its cost for ranking, used when the trainer ignored a knob
    peak_bytes: float | None  # the peak memory of the fullest GPU
    outcome: Outcome
    estimate: Estimate
    posterior: Posterior | None = None  # set for a prediction, and informed by any observed runs
    service: Service | None = None  # the measured latencies and throughput under traffic

    @property
    def seconds(self) -> float:
        """The step time, for callers that know that there is one."""
        assert self.step_time is not None
        return self.step_time

    def cost(self, objective: Objective) -> float:
        return max(objective.cost(self.layout, self.step_time or 0), self.least_cost)

    def ties_with(self, other: "Result", objective: Objective) -> bool:
        """Whether the difference between the two costs is within its error bar."""
        errors = (objective.error(result.layout, result.error_bar or 0) for result in (self, other))
        return abs(self.cost(objective) - other.cost(objective)) <= math.hypot(*errors)

    def is_near(self, seconds: float) -> bool:
        """Whether noise could put the step time on either side of a limit of `seconds`."""
        return abs(self.seconds - seconds) < (self.error_bar or 2 * self.time_error)


@dataclass(frozen=True)
class Untried:
    """A kind of layout that no trial has timed. Both figures are fractions of the winner's cost."""

    kind: str
    expected_loss: float  # how much worse the best layout of this kind is expected to be
    possible_gain: float  # how much better it could be if the cost model is wrong about this kind


@dataclass(frozen=True)
class Ranking:
    source: Source
    objective: Objective
    ranked: tuple[Result, ...]  # the best first
    late: tuple[Result, ...]  # results that ran but missed the objective's limit, the closest first
    failed: tuple[Result, ...]
    warnings: tuple[str, ...] = ()
    variants: frozenset[Layout] = frozenset()  # close variants that the terminal omits, to show more distinct layouts

    @property
    def rows(self) -> list[tuple[int | None, Result]]:
        """The rows of the summary, each with its rank, or with None if it missed the limit."""
        return [*enumerate(self.ranked, 1), *((None, result) for result in self.late)]

    def of(self, layout: Layout | None) -> Result | None:
        return next((result for result in self.ranked if result.layout == layout), None)

    def ties_with_best(self, result: Result) -> bool:
        return self.source is Source.MEASURED and result.ties_with(self.ranked[0], self.objective)

    @cached_property
    def frontier(self) -> set[Layout]:
        """The Pareto frontier: the layouts that no other row beats in both time and cost."""
        frontier, least = set(), math.inf
        for result in sorted((*self.ranked, *self.late), key=lambda one: (one.seconds, one.cost(self.objective))):
            if result.cost(self.objective) < least:
                frontier.add(result.layout)
                least = result.cost(self.objective)
        return frontier


def memory_verdict(peak: float, capacity: float, headroom: float) -> tuple[Status, str]:
    need = f"needs {readable(peak)} of {readable(capacity)}"
    if peak > capacity:
        return Status.OOM, need
    if peak > capacity * (1 - headroom):
        return Status.NO_HEADROOM, f"{need}, and memory_headroom asks for {headroom * 100:g}% free"
    return Status.OK, ""
