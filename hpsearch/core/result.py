"""The rows of the output files."""

from dataclasses import dataclass

from hpsearch.core.estimate import Estimate
from hpsearch.core.layout import Layout
from hpsearch.core.trial import Outcome, Source, Status


@dataclass(frozen=True)
class Candidate:
    """A layout that the planner considered. One that breaks a rule has no estimate."""

    layout: Layout
    status: Status
    reason: str = ""
    estimate: Estimate | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """A trial, judged."""

    layout: Layout
    source: Source
    status: Status
    message: str
    step_time: float | None  # measured if the source is, else modelled
    peak_bytes: float | None  # all that the fullest device must hold
    outcome: Outcome
    estimate: Estimate


@dataclass(frozen=True)
class Ranking:
    source: Source
    ranked: tuple[Result, ...]  # fastest first
    failed: tuple[Result, ...]
