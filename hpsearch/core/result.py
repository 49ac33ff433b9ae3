"""The rows of the output files."""

import math
from dataclasses import dataclass

from hpsearch.core.estimate import Estimate
from hpsearch.core.layout import Layout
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
    """The trials of one layout, judged."""

    layout: Layout
    source: Source
    status: Status
    message: str
    step_time: float | None  # measured if the source is, else modelled
    time_error: float = 0.0  # the standard error of a measured time
    runs: int = 1
    peak_bytes: float | None  # all that the fullest device must hold
    outcome: Outcome
    estimate: Estimate

    def ties_with(self, other: "Result") -> bool:
        """Whether their measured times lie within two standard errors of each other."""
        gap = abs((self.step_time or 0) - (other.step_time or 0))
        return gap <= 2 * math.hypot(self.time_error, other.time_error)


@dataclass(frozen=True)
class Ranking:
    source: Source
    ranked: tuple[Result, ...]  # fastest first
    failed: tuple[Result, ...]


def memory_verdict(peak: float, capacity: float, headroom: float) -> tuple[Status, str]:
    need = f"needs {readable(peak)} of {readable(capacity)}"
    if peak > capacity:
        return Status.OOM, need
    if peak > capacity * (1 - headroom):
        return Status.NO_HEADROOM, f"{need}, and memory_headroom asks for {headroom * 100:g}% free"
    return Status.OK, ""
