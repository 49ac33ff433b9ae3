"""Computes each layout's step time from its runs, and its error bar from the variation between runs."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpsearch.core.layout import Layout
from hpsearch.core.trial import Outcome, Status

# A search repeats few runs, so it starts from a prior on their standard deviation: most clusters are quiet, and some
# are noisy. Each entry has its probability, its typical deviation, and the spread of that deviation's logarithm.
_CLUSTERS = ((0.85, 0.0035, 0.5), (0.15, 0.04, 0.7))
_STDS = np.geomspace(0.001, 0.5, 48)
_PRIOR = sum(share / width * np.exp(-((np.log(_STDS / usual) / width) ** 2) / 2) for share, usual, width in _CLUSTERS)
_CONFIDENCE, _BARS = 0.95, np.geomspace(0.001, 1, 512).tolist()
_LEAST_DISTURBANCE = 0.15
_EXTRAPOLATION_ERROR = 0.02
_SHORT_RUN_ERROR = 0.1  # for a run that ended before this trainer is known to finish warming up

Runs = Sequence[Outcome]


@dataclass(frozen=True)
class Noise:
    """How much two runs of one layout differ. The steps of one run are correlated, so they cannot show this."""

    std: float  # relative
    bar: float  # half the width of the interval for one run, allowing for the uncertainty in `std`
    repeats: int

    @classmethod
    def of(cls, layouts: Iterable[Runs]) -> "Noise":
        logs = [list(map(_log_time, runs)) for runs in layouts if len(runs) > 1]
        repeats, squares = sum(len(own) - 1 for own in logs), sum(len(own) * np.var(own) for own in logs)
        evidence = np.log(_PRIOR) - repeats * np.log(_STDS) - squares / _STDS**2 / 2
        weights = np.exp(evidence - evidence.max())
        weights /= weights.sum()

        def is_wide_enough(bar: float) -> bool:
            return bool(weights @ [math.erf(bar / std / math.sqrt(2)) for std in _STDS] >= _CONFIDENCE)

        bar = _BARS[bisect_left(_BARS, True, hi=len(_BARS) - 1, key=is_wide_enough)]
        return cls(math.exp(weights @ np.log(_STDS)), bar, repeats)


@dataclass(frozen=True)
class Measurement:
    runs: Runs  # the runs that count
    seconds: float
    standard_error: float
    error_bar: float | None
    is_confirmed: bool


def measure(outcomes: Mapping[Layout, Runs]) -> dict[Layout, Measurement]:
    """A measurement for each layout that was timed."""
    timed = {layout: [run for run in runs if run.step_times] for layout, runs in outcomes.items()}
    counted = _undisturbed({layout: _most_complete(runs) for layout, runs in timed.items() if runs})
    noise, needed = Noise.of(counted.values()), steps_needed(run for runs in counted.values() for run in runs)

    def measurement(runs: Runs) -> Measurement:
        seconds, is_whole = statistics.fmean(run.step_time or 0 for run in runs), not runs[0].extrapolated
        is_short = not any(_covers(run, needed) for run in runs)
        other_errors = math.hypot(_EXTRAPOLATION_ERROR * (not is_whole), _SHORT_RUN_ERROR * is_short)
        root = math.sqrt(len(runs))
        return Measurement(
            runs,
            seconds,
            standard_error=seconds * math.hypot(noise.std / root, other_errors),
            error_bar=seconds * math.hypot(noise.bar / root, 2 * other_errors) if noise.repeats else None,
            is_confirmed=is_whole and len(runs) > 1 and any(run.is_long for run in runs),
        )

    return {layout: measurement(runs) for layout, runs in counted.items()}


def steps_needed(runs: Iterable[Outcome]) -> int:
    """The steps that a run needs to get past the warm-up, and to include the stalls, that these runs showed."""
    return max((run.steps_needed for run in runs if run.is_long), default=0)


def _covers(run: Outcome, steps: int) -> bool:
    return run.is_long or (run.steps_run or len(run.step_times) + 1) >= steps


def _most_complete(runs: Runs) -> Runs:
    """Prefers runs of whole steps to shortened ones, and drops runs that a longer run has shown to be too short."""
    finished = [run for run in runs if run.status is Status.OK]
    if any(not run.extrapolated for run in finished or runs):
        runs = [run for run in runs if not run.extrapolated]
    else:
        runs = [run for run in runs if run.extrapolated]
    needed = steps_needed(runs)
    return [run for run in runs if _covers(run, needed)]


def _undisturbed(layouts: dict[Layout, Runs]) -> dict[Layout, Runs]:
    """Drops outliers among each layout's runs, with a threshold that follows the cluster's noise."""

    def within(runs: Runs, distance: float) -> Runs:
        usual = statistics.median_low(map(_log_time, runs))  # of two runs, the faster: disturbances only slow
        return [run for run in runs if abs(_log_time(run) - usual) <= distance]

    noise = Noise.of(within(runs, _LEAST_DISTURBANCE) for runs in layouts.values())
    distance = max(_LEAST_DISTURBANCE, 8 * noise.std)
    return {layout: within(runs, distance) for layout, runs in layouts.items()}


def _log_time(run: Outcome) -> float:
    return math.log(run.step_time or 1)
