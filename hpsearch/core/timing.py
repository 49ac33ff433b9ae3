"""The rules that turn raw step times into a measurement, for every engine."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

FEWEST_TIMED_STEPS = 2  # below this there is no spread, so nothing to trust
_ENOUGH_TIMED_STEPS = 5
_STILL_WARMING = 1.1  # a leading step this much slower than those after it is warm-up
_MOST_WARM_UP_STEPS = 8
_RUN_TO_RUN = 0.005  # even steady steps differ this much between two runs


@dataclass(frozen=True)
class Step:
    seconds: float
    applied: bool = True  # false when a loss scaler skipped the optimizer
    first_token: float | None = None  # where a step is the generation of a batch: the seconds until then


@dataclass(frozen=True)
class Budget:
    max_steps: int
    max_seconds: float
    tolerance: float = 0.02  # the relative standard error at which more steps would add little
    prune_above: float | None = None  # seconds that no settled step may exceed, if the trial is to go on


def settled(steps: Sequence[Step]) -> list[float]:
    """The times of the real optimizer steps that came after warm-up."""
    times = [step.seconds for step in steps if step.applied][1:]
    while len(times) > 1 and times[0] > _STILL_WARMING * statistics.median(times[1:]):
        del times[0]
    return times


def spread(times: Sequence[float]) -> float:
    return statistics.stdev(times) if len(times) > 1 else 0.0


def settled_median(steps: Sequence[Step]) -> float:
    return statistics.median(settled(steps))


def standard_error(runs: Sequence[Sequence[float]]) -> float:
    """Of the mean of the runs' medians. Steps of one run share its luck, so many cannot stand in for a second run."""
    medians = [statistics.median(run) for run in runs]
    within = statistics.fmean(spread(run) ** 2 * (1 / len(run) + 1 / 4) for run in runs)
    variance = max(within, spread(medians) ** 2) + (_RUN_TO_RUN * statistics.fmean(medians)) ** 2
    return math.sqrt(variance / len(runs))


def is_behind(times: Sequence[float], budget: Budget) -> bool:
    return budget.prune_above is not None and min(times) > budget.prune_above


def extrapolated(steps: Mapping[int, Step], micro_batches: int) -> Step:
    """From two steps of different lengths: a step costs a fixed part, and the same again for each micro-batch."""
    (few, short), (more, longer) = sorted(steps.items())
    each = max(longer.seconds - short.seconds, 0) / (more - few)
    return Step(longer.seconds + (micro_batches - more) * each, short.applied and longer.applied)


def warm_up(run_step: Callable[[], Step], first: Step) -> Step:
    """Runs steps until one is a real one and no faster than the one before, and returns it."""
    previous = first
    for _ in range(_MOST_WARM_UP_STEPS):
        step = run_step()
        if step.applied and previous.applied and previous.seconds <= _STILL_WARMING * step.seconds:
            break
        previous = step
    return step


def time_steps(run_step: Callable[[], Step], budget: Budget, done: Sequence[Step] = ()) -> list[Step]:
    """Runs steps until their time is known well, or the budget is spent.

    It decides from the steps alone, never from a clock, so ranks that agree on the steps stop together.
    """
    steps = list(done)
    while not is_enough(steps, budget):
        steps.append(run_step())
    return steps


def is_enough(steps: Sequence[Step], budget: Budget) -> bool:
    if len(steps) >= budget.max_steps:
        return True
    times = settled(steps)
    if len(times) < FEWEST_TIMED_STEPS:
        return False
    if is_behind(times, budget) or sum(step.seconds for step in steps) + max(times) > budget.max_seconds:
        return True
    error = spread(times) / math.sqrt(len(times))
    return len(times) >= _ENOUGH_TIMED_STEPS and error < budget.tolerance * statistics.median(times)
