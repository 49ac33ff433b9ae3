"""The times that each trial recorded, and what the trials cost."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from hpsearch.core.money import amount
from hpsearch.core.result import Candidate, Ranking
from hpsearch.core.trial import Outcome, Source, Trial
from hpsearch.core.units import counted
from hpsearch.report.bignlp_grid import START_SECONDS, training_seconds
from hpsearch.report.page.rendering import rounded
from hpsearch.report.terminal import figure
from hpsearch.report.view import View

_MOST_POINTS = 500  # of one trial


def timed_trials(view: View, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    return [
        {"number": number, "name": view.name_of(trial.layout), "status": trial.outcome.status}
        | _series(trial.outcome, view.timing.per_second)
        for number, trial in enumerate(trials, 1)
        if trial.outcome.step_times
    ]


def _series(outcome: Outcome, per_second: float) -> dict[str, Any]:
    """The journal has the number of warm-up steps, and the times of the steps after them."""
    times = [answer[2] for answer in outcome.answers] or outcome.step_times
    warm_up = max(outcome.steps_run - len(times), 0)
    points = list(enumerate(times, warm_up + 1))
    stride = math.ceil(len(points) / _MOST_POINTS)
    return {
        "warm_up": warm_up if outcome.steps_run else None,  # the first release did not count them
        "points": [(step, rounded(seconds * per_second)) for step, seconds in points[::stride]],
        "stride": stride,
        "time": rounded((outcome.step_time or 0) * per_second),
        "is_extrapolated": outcome.extrapolated,
    }


def cost_of_search(view: View, ranking: Ranking, candidates: Sequence[Candidate], trials: Sequence[Trial]) -> str:
    on_cpu = view.job.hardware.device.kind == "cpu"
    unit, seconds_in_unit = ("core-minutes", 60) if on_cpu else ("GPU-hours", 3600)
    spent = sum(trial.outcome.wall_seconds * trial.outcome.devices for trial in trials) / seconds_in_unit
    timed = [result for result in ranking.ranked if result.source in (Source.MEASURED, Source.PROFILED)]
    scale = statistics.median([result.seconds / result.estimate.step_time for result in timed] or [1])
    grid = [
        layout.world_size * (START_SECONDS * (not on_cpu) + training_seconds(step_time * scale))
        for layout, step_time in view.reference_grid(candidates)
    ]
    runs = counted(sum(trial.outcome.attempts for trial in trials), "trial")
    ours = f"This search ran {runs}, {f'for {figure(spent)} {unit}' if spent else 'on no GPU'}."
    if view.price and spent:
        ours += f" That cost {amount(spent * seconds_in_unit / 3600 * view.price)}."
    theirs = (
        f" A full grid search as bignlp-hp-tool runs it, with {counted(len(grid), 'job')} of 50 steps, would take an "
        f"estimated {figure(sum(grid) / seconds_in_unit)} {unit}."
    )
    return (ours if trials else "This search ran nothing.") + theirs * bool(grid)
