"""Detects runs that were fast but wrong: memory leaks, knobs that the trainer ignores, and losses that disagree."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, pairwise

from hpsearch.core.knobs import SEARCHED, Knob
from hpsearch.core.result import Result
from hpsearch.core.trial import Outcome, Status
from hpsearch.core.units import readable
from hpsearch.plan.base import Plan

_LONG_JOB_STEPS = 100_000
_FEWEST_READINGS, _WINDOWS = 16, 5  # the first window is skipped, since the allocator is still warming up
_UNSLOWED = 0.8  # growth that keeps this fraction of its rate from window to window is not levelling off
_SAME_MEMORY, _SAME_TIME = 0.003, 0.015
_CLEARLY_OTHER_MEMORY, _CLEARLY_OTHER_TIME = 0.05, 0.1
_LOSSES_COMPARED = 10  # later losses drift apart even between correct runs
_OTHER_LOSS = 0.03

Pair = tuple[Result, Result]  # two results that differ in one knob; the first should need less memory


def memory_growth(run: Outcome, capacity: float) -> str | None:
    """Describes a leak that would exhaust memory in a long job. An allocator's warm-up levels off, and is ignored."""
    readings = run.memory_by_step
    if len(readings) < _FEWEST_READINGS:
        return None
    size = len(readings) // _WINDOWS
    windows = [readings[start : start + size] for start in range(len(readings) % size, len(readings), size)]
    rises = [later - earlier for earlier, later in pairwise(map(statistics.fmean, windows[1 - _WINDOWS :]))]
    jitter = statistics.fmean(max(earlier - later, 0) for earlier, later in pairwise(readings[size:]))
    if min(rises) <= 4 * jitter / size**0.5 or readings[-1] <= readings[-size - 1]:
        return None
    pace, kept = statistics.fmean(rises) / size, (rises[-1] / rises[0]) ** (1 / (len(rises) - 1))
    to_come = pace * _LONG_JOB_STEPS if kept >= _UNSLOWED else rises[-1] * kept / (1 - kept)
    if (room := capacity - max(run.device_bytes or 0, readings[-1])) >= to_come:
        return None
    step = (run.steps_run or len(readings)) + max(room, 0) / pace
    return f"its memory grows by {readable(pace)} a step, so it would run out near step {step:,.0f}"


def pairs_in(knob: Knob, results: Sequence[Result]) -> list[Pair]:
    def differ_in_it_alone(pair: Pair) -> bool:
        return pair[0].layout.extras == pair[1].layout.extras and all(
            (other.value_in(pair[0].layout) != other.value_in(pair[1].layout)) == (other == knob) for other in SEARCHED
        )

    timed = sorted((result for result in results if result.step_time), key=lambda one: one.estimate.memory.total)
    return list(filter(differ_in_it_alone, combinations(timed, 2)))


def ignored_knobs(results: Sequence[Result]) -> dict[Knob, list[Pair]]:
    """The knobs that should have changed the time or the memory, but changed neither in any pair of layouts."""
    if any(result.outcome.answers for result in results):  # a server's limits have no effect until traffic hits them
        return {}
    peaks = [result.peak_bytes for result in results if result.peak_bytes]
    memory_varies = bool(peaks) and max(peaks) > min(peaks) * (1 + _CLEARLY_OTHER_MEMORY)

    def ran_alike(one: Result, other: Result) -> bool:
        if _apart(one.peak_bytes or 1, other.peak_bytes or 1) > _SAME_MEMORY:
            return False
        # If memory readings differ between layouts at all, equal readings are strong evidence, so times may be noisier.
        noise = 4 * max(one.time_error, other.time_error) / one.seconds if memory_varies else 0
        return _apart(one.seconds, other.seconds) <= max(_SAME_TIME, noise)

    def should_differ(knob: Knob, one: Result, other: Result) -> bool:
        if one.peak_bytes:
            return _apart(one.estimate.memory.total, other.estimate.memory.total) > _CLEARLY_OTHER_MEMORY
        # Equal times alone may be chance, so they count only against a knob that decides what fits.
        return knob.grows_memory and _apart(one.estimate.step_time, other.estimate.step_time) > _CLEARLY_OTHER_TIME

    varied = (knob for knob in SEARCHED if len({knob.value_in(result.layout) for result in results}) > 1)
    return {
        knob: pairs
        for knob in varied
        if (pairs := pairs_in(knob, results))
        and all(ran_alike(*pair) for pair in pairs)
        and any(should_differ(knob, *pair) for pair in pairs)
    }


def allowing_for_ignored_knobs(results: list[Result], plan: Plan) -> list[Result]:
    """Corrects for ignored knobs: such a trial proves neither that its layout fits nor that it is the faster one."""
    judged, objective = {result.layout: result for result in results}, plan.objective
    for knob, pairs in ignored_knobs(results).items():
        for leaner, larger in pairs:
            if objective.cost(leaner.layout, 1) == objective.cost(larger.layout, 1):
                behind = math.nextafter(judged[leaner.layout].cost(objective), math.inf)
                judged[larger.layout] = replace(
                    judged[larger.layout], least_cost=max(behind, judged[larger.layout].least_cost)
                )
        message = f"it is predicted not to fit, and may have run only because the trainer seems to ignore {knob.name}"
        for result in judged.values():
            if result.status is Status.OK and result.estimate.memory.total > plan.memory_limit:
                judged[result.layout] = replace(result, status=Status.INVALID, message=message)
    return list(judged.values())


def warnings(results: Sequence[Result], leader: Result | None, compares_losses: bool) -> Iterator[str]:
    for knob, pairs in ignored_knobs(results).items():
        one, other = (knob.spelled(knob.stated_in(result.layout)) for result in pairs[0])
        yield (
            f"Warning: {knob.column} changed neither time nor memory between {one} and {other}, so the trainer may "
            f"ignore it. Check that your command passes {knob.name} to the trainer, and search again."
        )
    if leader and (rise := _late_rise(leader.outcome.memory_by_step)):
        yield (
            f"Warning: row 1's memory rose from {rise} late in a run. There are too few readings to tell a memory "
            "leak from the allocator warming up. Have the trainer print its memory at every step."
        )
    if compares_losses and (warning := _losses_that_differ(results)):
        yield warning


def _late_rise(readings: Sequence[float]) -> str | None:
    if not 1 < len(set(readings)) < _WINDOWS:
        return None
    earlier, last = readings[len(readings) // 3], readings[-1]
    return f"{readable(earlier)} to {readable(last)}" if last > earlier * (1 + _CLEARLY_OTHER_MEMORY) else None


def _losses_that_differ(results: Sequence[Result]) -> str | None:
    """Warns if losses differ between layouts, which all train the same model on the same batches."""
    seen = [result for result in results if len(result.outcome.losses) > 1]
    if len(seen) < 2:
        return None
    steps = min(_LOSSES_COMPARED, *(len(result.outcome.losses) for result in seen))

    def loss(result: Result) -> float:
        return statistics.fmean(result.outcome.losses[:steps])

    usual = sorted(seen, key=loss)[len(seen) // 2]
    odd = [result for result in seen if abs(loss(result) - loss(usual)) > _OTHER_LOSS * max(abs(loss(usual)), 1)]
    if not odd:
        return None
    first, others = min(odd, key=lambda one: one.step_time or 0), f", as do {len(odd) - 1} more" * (len(odd) > 1)
    return (
        f"Warning: losses differ between layouts that should agree. Over the first {steps} steps, {usual.layout.name} "
        f"has a mean loss of {loss(usual):.4g}, but {first.layout.name} has {loss(first):.4g}{others}. "
        "One of them may compute a wrong result, so check before you launch either."
    )


def _apart(one: float, other: float) -> float:
    return max(one, other) / min(one, other) - 1
