"""The training search's part of the page."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hpsearch.core.files import write_atomically
from hpsearch.core.request import Request
from hpsearch.core.result import Candidate, Ranking, Result
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.core.units import GIB, counted
from hpsearch.report.breakdown import label_of
from hpsearch.report.csvfile import read_rows
from hpsearch.report.folder import TrainingFolder
from hpsearch.report.metrics import GRID_SECONDS, GRID_STEPS, START_SECONDS
from hpsearch.report.page.charts import Chart, Line, Point, kind_of, limit_line, scatter
from hpsearch.report.page.rendering import render
from hpsearch.report.terminal import figure
from hpsearch.report.training import counts_samples, job_lines, what_was_observed, winner_sentence

_KNOBS = ("TP", "PP", "DP", "VP", "CP", "EP", "MBS", "Act Ckpt Layers", "ZeRO Stage", "Offload", "Rollout Chunk")
_WHEN_IDLE = {"VP": "1", "CP": "1", "EP": "1", "Offload": "0", "Rollout Chunk": ""}
_OF_SAMPLES = {"Samples/s": "Samples per Second", "GiB": "Peak Memory GiB"}
_OF_TOKENS = {"Tokens/s": "Tokens per Second", "GiB": "Peak Memory GiB", "MFU": "MFU", "Days": "Days to Train"}
_MOST_BREAKDOWNS, _MOST_REASONS = 5, 12


@dataclass(frozen=True)
class Breakdown:
    name: str
    seconds: dict[str, float]
    gib: dict[str, float]


def write_training_part(
    folder: TrainingFolder,
    request: Request,
    ranking: Ranking,
    candidates: Sequence[Candidate],
    trials: Sequence[Trial],
    launch: str | None,
    doubts: Sequence[str],
) -> None:
    """After the summary, whose figures it shows."""
    ranked, capacity = read_rows(folder.summary), request.job.hardware.device.memory_bytes / GIB
    figures = _OF_SAMPLES if counts_samples(request.job) else _OF_TOKENS
    part = render(
        "training",
        job=[*job_lines(request), *request.notes],
        winner=winner_sentence(request, ranking),
        evidence=what_was_observed(request, ranking),
        doubts=doubts,
        launch=launch,
        cost=_cost(request, ranking, candidates, trials),
        ranked=ranked,
        knobs=[knob for knob in _KNOBS if {row[knob] for row in ranked} != {_WHEN_IDLE.get(knob)}],
        figures={name: column for name, column in figures.items() if ranked[0][column]},
        memory_chart=_speed_against_memory(request, ranking),
        capacity_gib=capacity,
        limit_gib=capacity * (1 - request.space.memory_headroom),
        breakdowns=[_breakdown(result) for result in ranking.ranked[:_MOST_BREAKDOWNS]],
        accuracy_chart=ranking.source is Source.MEASURED and _predicted_against_measured(ranking),
        failed=[(result.layout.name, result) for result in ranking.failed],
        refusals=_refusals(candidates),
    )
    write_atomically(folder.page_part, part)


def _with_kinds(ranking: Ranking) -> list[tuple[Result, str]]:
    """The winner comes last, to be drawn on top."""
    failed = [(result, "oom" if result.status is Status.OOM else kind_of(None)) for result in ranking.failed]
    return failed + [(result, kind_of(rank)) for rank, result in enumerate(ranking.ranked, 1)][::-1]


def _speed_against_memory(request: Request, ranking: Ranking) -> Chart:
    """A layout that ran out of memory has no speed, and stands on the axis, at the limit or beyond."""
    capacity = request.job.hardware.device.memory_bytes
    points = [
        Point(
            (result.peak_bytes or max(result.estimate.memory.total, capacity * (kind == "oom"))) / GIB,
            request.job.tokens_per_step / result.step_time if result.step_time and kind != "oom" else 0,
            kind,
            result.layout.name,
        )
        for result, kind in _with_kinds(ranking)
        if result.step_time or kind == "oom"
    ]
    limit = limit_line(capacity / GIB, "device limit", points)
    return scatter("Peak memory, GiB", "Tokens a second", points, limit)


def _predicted_against_measured(ranking: Ranking) -> Chart:
    points = [
        Point(result.estimate.step_time, result.step_time, kind, result.layout.name)
        for result, kind in _with_kinds(ranking)
        if result.step_time
    ]
    reach = max(min(point.x, point.y) for point in points)
    equal = Line([(0, 0), (reach, reach)], "equal")
    return scatter("Predicted seconds a step", "Measured seconds a step", points, [equal])


def _breakdown(result: Result) -> Breakdown:
    return Breakdown(
        result.layout.name,
        {label_of(part): value for part, value in result.estimate.time._asdict().items()},
        {label_of(part): value / GIB for part, value in result.estimate.memory._asdict().items()},
    )


def _cost(request: Request, ranking: Ranking, candidates: Sequence[Candidate], trials: Sequence[Trial]) -> str:
    hardware = request.job.hardware
    on_cpu = hardware.device.kind == "cpu"
    unit, seconds_in_unit = ("core-minutes", 60) if on_cpu else ("GPU-hours", 3600)
    spent = sum(trial.outcome.wall_seconds * trial.outcome.devices for trial in trials) / seconds_in_unit
    timed = [result for result in ranking.ranked if result.source in (Source.MEASURED, Source.PROFILED)]
    scale = statistics.median([(result.step_time or 0) / result.estimate.step_time for result in timed] or [1])
    steps = [row.estimate.step_time * scale for row in candidates if row.estimate and row.status is Status.OK]
    grid = sum(START_SECONDS * (not on_cpu) + min(GRID_STEPS * step, GRID_SECONDS) for step in steps)
    ours = f"This search ran {counted(len(trials), 'trial')}" + (
        f", for {figure(spent)} {unit}." if spent else ", on no GPU."
    )
    return (
        f"{ours if trials else 'This search ran nothing.'} A full grid search, with {GRID_STEPS} steps of each of the "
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
