"""The rules that turn raw step times into a measurement, for every engine."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

FEWEST_TIMED_STEPS = 2  # below this there is no spread, so nothing to trust
_ENOUGH_TIMED_STEPS = 5
_STILL_WARMING = 1.1  # a leading step this much slower than those after it is warm-up
_TIGHT = 0.01  # relative standard error at which more steps would add little


@dataclass(frozen=True)
class Step:
    seconds: float
    applied: bool = True  # false when a loss scaler skipped the optimizer


@dataclass(frozen=True)
class Budget:
    max_steps: int
    max_seconds: float


def settled(steps: Sequence[Step]) -> list[float]:
    """The times of the real optimizer steps that came after warm-up."""
    times = [step.seconds for step in steps if step.applied][1:]
    while len(times) > 1 and times[0] > _STILL_WARMING * statistics.median(times[1:]):
        del times[0]
    return times


def spread(times: Sequence[float]) -> float:
    return statistics.stdev(times) if len(times) > 1 else 0.0


def time_steps(run_step: Callable[[], Step], budget: Budget, done: Sequence[Step] = ()) -> list[Step]:
    """Runs steps until their time is known well, or the budget is spent.

    It decides from the steps alone, never from a clock, so ranks that agree on the steps stop together.
    """
    steps = list(done)
    while not _finished(steps, budget):
        steps.append(run_step())
    return steps


def _finished(steps: Sequence[Step], budget: Budget) -> bool:
    if len(steps) >= budget.max_steps:
        return True
    times = settled(steps)
    if len(times) < FEWEST_TIMED_STEPS:
        return False
    if sum(step.seconds for step in steps) + max(times) > budget.max_seconds:
        return True
    error = spread(times) / math.sqrt(len(times))
    return len(times) >= _ENOUGH_TIMED_STEPS and error <= _TIGHT * statistics.median(times)
