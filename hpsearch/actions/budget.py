"""What a search's trials cost: in a plan, before the first is started on a cluster, and at the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from hpsearch.config.request import Request
from hpsearch.core.estimate import Estimate
from hpsearch.core.hardware import Device
from hpsearch.core.layout import Layout
from hpsearch.core.money import amount, unit_of
from hpsearch.core.request import SearchLimits, TrialSettings
from hpsearch.core.result import Result
from hpsearch.core.trial import Source, Trial
from hpsearch.core.units import counted
from hpsearch.plan.base import Plan
from hpsearch.report.bignlp_grid import START_SECONDS
from hpsearch.report.terminal import figure, say
from hpsearch.search.loop import device_hours
from hpsearch.trainers.attempts import time_limit

_USUAL_STEPS, _FEWEST_STEPS = 6, 3  # of a trial, warm-up included
_USUAL_SHORT_TRIALS = 5  # apart from the first trial, and the two long ones that confirm the winner


def likely_hours(winner: Result, limits: SearchLimits, settings: TrialSettings) -> float:
    """The device-hours that a guided search is likely to take."""
    short, long = _hours_of_trials(winner.layout, winner.estimate, settings, time_limit(winner.estimate, settings))
    return sum([long, *[short] * _USUAL_SHORT_TRIALS, long, long][: limits.max_trials])


def what_trials_would_cost(winner: Result, request: Request, what: str) -> str:
    limits, settings, spent = (
        request.limits,
        request.testbed.settings,
        _Spent(request.job.hardware.device, request.deployment.price),
    )
    most = limits.max_trials * winner.layout.world_size * time_limit(winner.estimate, settings) / 3600
    return (
        f"Trials to measure {what} are likely to take {spent(likely_hours(winner, limits, settings))}. If every "
        f"trial ran to its time limit, they would take about {spent(min(most, limits.max_gpu_hours or most))}. "
        "limit_search_runs and max_gpu_hours cap that."
    )


def what_trials_cost(trials: Sequence[Trial], device: Device, price: float) -> str:
    hours = device_hours(trials)
    return (
        f"This search took {_Spent(device, price)(hours)}."
        if hours
        else "This search ran no timed trial, so it cost nothing."
    )


@dataclass(frozen=True)
class _Spent:
    device: Device
    price: float | None

    def __call__(self, hours: float) -> str:
        cost = f" (a cost of {amount(hours * self.price)})" if self.price else ""
        return f"{figure(hours)} {unit_of(self.device)}-hours{cost}"


def _hours_of_trials(layout: Layout, estimate: Estimate, settings: TrialSettings, limit: float) -> list[float]:
    """The device-hours of a usual trial and of a long one."""
    runs = (START_SECONDS + estimate.seconds_of_trial(steps) for steps in (_USUAL_STEPS, settings.max_steps))
    return [layout.world_size * min(seconds, limit) / 3600 for seconds in runs]


def show_cost(
    plan: Plan,
    source: Source,
    limits: SearchLimits,
    settings: TrialSettings,
    trials: Sequence[Trial],
    first: Layout,
    at_once: int,
    price: float | None,
) -> None:
    spent = _Spent(plan.job.hardware.device, price)
    valid = [row.layout for row in plan.candidates if row.estimate]
    if (count := limits.max_trials - len(trials)) <= 0:
        return
    gpus, slowest = 1, None
    if source is Source.MEASURED:
        gpus = max(layout.world_size for layout in valid)
        recomputing = (
            layout.but(act_ckpt_layers=max(layout.stage_layers) * (not plan.job.generation)) for layout in valid
        )
        slowest = max(map(plan.estimate, recomputing), key=attrgetter("step_time"))
    seconds = time_limit(slowest, settings)
    most, cap = count * gpus * seconds / 3600, "max_gpu_hours sets a lower cap."
    if limits.max_gpu_hours is not None:  # which is checked only before a trial starts
        most = min(most, max(limits.max_gpu_hours - device_hours(trials), 0) + at_once * gpus * seconds / 3600)
        cap = f"No trial starts once max_gpu_hours={limits.max_gpu_hours:g} is spent."
    each = f"each on {counted(gpus, unit_of(spent.device))} for up to {seconds / 60:.3g} minutes"
    say(f"At most {spent(most)}, retries aside: {counted(count, 'trial')}, {each}. {cap}")
    if source is not Source.MEASURED:
        return
    estimate = plan.estimate(first)
    step = estimate.step_time
    likely, long = _hours_of_trials(first, estimate, settings, seconds)
    usual = " A guided search seldom needs more than 15 in all." * (limits.strategy == "guided")
    say(f"A trial is likely to take {spent(likely)}, and a long one {figure(long)}.{usual}")
    if _FEWEST_STEPS * step > seconds:
        say(f"Warning: a step is predicted to take {figure(step / 60)} minutes. Raise max_minutes_per_run.", "bold")
