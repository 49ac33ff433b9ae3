"""What the page needs of the two searches beyond their CSV files."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hpsearch.core.request import Request
from hpsearch.core.result import Candidate, Ranking
from hpsearch.core.serving import ServingRequest, Standing
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.core.units import GIB, counted
from hpsearch.report import serving
from hpsearch.report.breakdown import label_of
from hpsearch.report.terminal import figure
from hpsearch.report.training import job_lines, what_was_observed, winner_sentence

_MOST_BREAKDOWNS, _MOST_REASONS = 5, 12
_GRID_STEPS, _GRID_SECONDS, _START_SECONDS = 50, 20 * 60, 60  # bignlp-hp-tool's trials, and a cluster's start-up


@dataclass(frozen=True)
class Breakdown:
    name: str
    seconds: dict[str, float]
    gib: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Details:
    job: list[str]
    winner: str
    evidence: list[str]
    launch: str | None
    cost: str
    capacity_gib: float
    limit_gib: float
    breakdowns: list[Breakdown]
    refusals: list[tuple[int, str, str]]  # how many layouts, and one of them with its reason


@dataclass(frozen=True, kw_only=True)
class ServingDetails:
    job: list[str]
    winner: str
    evidence: str


def training_details(
    request: Request,
    ranking: Ranking,
    candidates: Sequence[Candidate],
    trials: Sequence[Trial],
    launch: str | None,
    is_finished: bool,
) -> Details:
    capacity = request.job.hardware.device.memory_bytes / GIB
    unfinished = [] if is_finished else ["A limit ended this search early, so row 1 may change."]
    return Details(
        job=job_lines(request),
        winner=winner_sentence(request, ranking),
        evidence=[*what_was_observed(request, ranking).splitlines(), *unfinished],
        launch=launch,
        cost=_cost(request, ranking, candidates, trials),
        capacity_gib=capacity,
        limit_gib=capacity * (1 - request.space.memory_headroom),
        breakdowns=[
            Breakdown(
                result.layout.name,
                {label_of(part): value for part, value in result.estimate.time._asdict().items()},
                {label_of(part): value / GIB for part, value in result.estimate.memory._asdict().items()},
            )
            for result in ranking.ranked[:_MOST_BREAKDOWNS]
        ],
        refusals=_refusals(candidates),
    )


def serving_details(request: ServingRequest, first: Standing) -> ServingDetails:
    verdict = "The best serving layout is" if first.rank else "No layout meets the latency limit. The closest is"
    return ServingDetails(
        job=[*serving.job_lines(request), *request.notes],
        winner=f"{verdict} {serving.describe(first.result)}.",
        evidence=serving.provenance(request, first.result.source),
    )


def _cost(request: Request, ranking: Ranking, candidates: Sequence[Candidate], trials: Sequence[Trial]) -> str:
    hardware = request.job.hardware
    on_cpu = hardware.device.kind == "cpu"
    unit, seconds_in_unit = ("core-minutes", 60) if on_cpu else ("GPU-hours", 3600)
    spent = sum(trial.outcome.wall_seconds * trial.outcome.devices for trial in trials) / seconds_in_unit
    timed = [result for result in ranking.ranked if result.source in (Source.MEASURED, Source.PROFILED)]
    scale = statistics.median([(result.step_time or 0) / result.estimate.step_time for result in timed] or [1])
    steps = [row.estimate.step_time * scale for row in candidates if row.estimate and row.status is Status.OK]
    grid = sum(_START_SECONDS * (not on_cpu) + min(_GRID_STEPS * step, _GRID_SECONDS) for step in steps)
    ours = f"This search ran {counted(len(trials), 'trial')}" + (f", for {figure(spent)} {unit}." if spent else ".")
    return (
        f"{ours if trials else 'This search ran nothing.'} A full grid, with {_GRID_STEPS} steps of each of the "
        f"{counted(len(steps), 'layout')} predicted to fit, would take an estimated "
        f"{figure(grid * hardware.world_size / seconds_in_unit)} {unit}."
    )


def _refusals(candidates: Sequence[Candidate]) -> list[tuple[int, str, str]]:
    """Reasons that differ only in their numbers are one."""
    alike: dict[str, list[Candidate]] = defaultdict(list)
    for row in candidates:
        if row.status is not Status.OK:
            alike[re.sub(r"^stage \d+ |[\d.,]+", "", row.reason)].append(row)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_MOST_REASONS]
    return [(len(rows), rows[0].layout.name, rows[0].reason) for rows in commonest]
