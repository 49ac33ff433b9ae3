"""The rules that turn raw step times into a measurement, for every engine."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from hpsearch.core.steady_state import steady

FEWEST_TIMED_STEPS = 2  # fewer steps give no standard deviation
_ENOUGH_TIMED_STEPS = 5
_STILL_FALLING = 1.1
_MOST_WARM_UP_STEPS = 8


@dataclass(frozen=True)
class Step:
    seconds: float
    applied: bool = True  # false when a loss scaler skipped the optimizer
    first_token: float | None = None  # for inference, the seconds until the batch's first token
    loss: float | None = None
    memory_bytes: float | None = None  # the memory that the trainer reported at this step, allocated or reserved


@dataclass(frozen=True)
class Budget:
    max_steps: int
    max_seconds: float
    tolerance: float = 0.02  # the relative standard error at which more steps would add little
    prune_above: float | None = None  # the trial stops early if every step after warm-up takes more seconds than this
    min_steps: int = 0  # until this many steps have run, only the time limit ends the trial


def applied_times(steps: Sequence[Step]) -> list[float]:
    """The times of the steps that updated the weights, except the first, which is never typical."""
    return [step.seconds for step in steps if step.applied][1:]


def settled(steps: Sequence[Step]) -> list[float]:
    return steady(applied_times(steps))


def has_diverged(steps: Sequence[Step]) -> bool:
    """Whether a step with a non-finite loss updated the weights. A loss scaler may skip such a step and recover."""
    return any(step.applied and is_nan(step) for step in steps)


def is_nan(step: Step) -> bool:
    return step.loss is not None and not math.isfinite(step.loss)


def spread(times: Sequence[float]) -> float:
    return statistics.stdev(times) if len(times) > 1 else 0.0


def settled_median(steps: Sequence[Step]) -> float:
    return statistics.median(settled(steps))


def is_behind(times: Sequence[float], budget: Budget) -> bool:
    return budget.prune_above is not None and min(times) > budget.prune_above


def extrapolated(steps: Mapping[int, Step], micro_batches: int) -> Step:
    """Extrapolates from two shortened steps, assuming a fixed cost plus a constant cost per micro-batch."""
    (few, short), (more, longer) = sorted(steps.items())
    each = max(longer.seconds - short.seconds, 0) / (more - few)
    seconds = longer.seconds + (micro_batches - more) * each
    return replace(longer, seconds=seconds, applied=short.applied and longer.applied)


def warm_up(run_step: Callable[[], Step], first: Step) -> Step:
    """Runs steps until one updates the weights and is not much faster than the one before. Returns that step."""
    previous = first
    for _ in range(_MOST_WARM_UP_STEPS):
        step = run_step()
        if step.applied and previous.applied and previous.seconds <= _STILL_FALLING * step.seconds:
            break
        previous = step
    return step


def time_steps(run_step: Callable[[], Step], budget: Budget, done: Sequence[Step] = ()) -> list[Step]:
    """Runs steps until the step time is known precisely enough, or the budget is spent.

    The decision uses only the steps and never a clock, so ranks that agree on the steps stop together.
    """
    steps = list(done)
    while not is_enough(steps, budget):
        steps.append(run_step())
    return steps


def is_enough(steps: Sequence[Step], budget: Budget) -> bool:
    if len(steps) >= budget.max_steps or has_diverged(steps):
        return True
    times = settled(steps)
    if len(times) < FEWEST_TIMED_STEPS:
        return False
    if sum(step.seconds for step in steps) + max(times) > budget.max_seconds:
        return True
    if len(steps) < budget.min_steps:
        return False
    if is_behind(times, budget):
        return True
    error = spread(times) / math.sqrt(len(times))
    return len(times) >= _ENOUGH_TIMED_STEPS and error < budget.tolerance * statistics.median(times)
