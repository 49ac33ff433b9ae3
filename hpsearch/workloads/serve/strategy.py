"""Decides which batch sizes the inference search times."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result, Untried
from hpsearch.core.serving import per_gpu
from hpsearch.core.trial import Order, Status
from hpsearch.search.guide.kinds import untested
from hpsearch.search.ranking import best_first
from hpsearch.workloads.serve.plan import ServingPlan

# How many times faster than predicted a layout may be: before any trial, after trials of another TP and PP, and after a
# trial of the same TP and PP, for each doubling between the two batch sizes.
_ERROR_UNTIMED, _ERROR_ELSEWHERE, _ERROR_PER_DOUBLING = 2.0, 1.6, 1.2
_SURPRISE = 1.15


@dataclass(frozen=True)
class _Prediction:
    layout: Layout
    latency: float
    error_factor: float

    @property
    def least_latency(self) -> float:
        return self.latency / self.error_factor

    @property
    def throughput(self) -> float:
        return per_gpu(self.layout, self.latency)


@dataclass(frozen=True)
class Batches:
    """With `exhaustive`, it times every TP and PP, at every batch that can fit and can meet the limit."""

    plan: ServingPlan
    top_n: int
    exhaustive: bool = False
    fills_memory: bool = False  # the server fills spare memory with KV cache, so its peak says nothing

    @property
    def max_latency(self) -> float:
        return self.plan.objective.max_seconds

    def __call__(self, results: Sequence[Result]) -> list[Order]:
        predictions = self._predictions(results)
        untried = [one.layout for one in predictions]
        wanted = (_after_an_error(layout, untried, results) for layout in self._new(predictions, results))
        if layouts := list(dict.fromkeys(wanted)):
            return [Order(layout) for layout in layouts]
        return [Order(result.layout, is_long=True) for result in self._surprises(results)]

    def untried(self, results: Sequence[Result]) -> list[Untried]:
        best = _throughput(best_first(results, self.plan.objective)[0])
        possible = [one for one in self._predictions(results) if one.least_latency <= self.max_latency]
        costs, timed = np.array([best / one.throughput for one in possible]), [one.layout for one in _ran(results)]
        return [untried for _, _, untried in untested([one.layout for one in possible], costs, timed)]

    def _predictions(self, results: Sequence[Result]) -> list[_Prediction]:
        """Predictions for the untried layouts that may run, the highest throughput first."""
        tried = {result.layout for result in results}
        untried = [layout for layout in self.plan.valid if layout not in tried and self._may_run(layout, results)]
        return sorted((self._prediction(layout, results) for layout in untried), key=lambda one: -one.throughput)

    def _new(self, predictions: Sequence[_Prediction], results: Sequence[Result]) -> list[Layout]:
        """Picks layouts that may win; failing that, the lowest latency; failing that, enough to fill the table."""
        ranked = best_first(results, self.plan.objective)
        best = _throughput(ranked[0]) if ranked and not self.exhaustive else 0
        possible = [one for one in predictions if one.least_latency <= self.max_latency]
        possible.sort(key=lambda one: one.latency > self.max_latency)  # a layout that meets the limit rules out others
        lowest = min((result.seconds for result in _ran(results)), default=math.inf)
        quicker = sorted((one for one in predictions if one.latency < lowest), key=lambda one: one.latency)
        has_quickest = any(result.layout.mbs <= quicker[0].layout.mbs for result in _ran(results)) if quicker else True
        wanted = (
            [one for one in possible if one.throughput * one.error_factor > best]
            or ([] if ranked and has_quickest else quicker[:1])
            or [one for one in possible if one.latency <= self.max_latency][: max(self.top_n - len(ranked), 0)]
        )
        return [one.layout for one in wanted]

    def _surprises(self, results: Sequence[Result]) -> list[Result]:
        """The results that ran once, were far slower than the other runs predict, and might otherwise have won."""
        ranked = best_first(results, self.plan.objective)
        best = _throughput(ranked[0]) if ranked else 0

        def is_one(result: Result) -> bool:
            expected = self._prediction(result.layout, [other for other in results if other is not result])
            hoped = expected.latency / _SURPRISE**0.5
            could_win = hoped <= self.max_latency and per_gpu(result.layout, hoped) > best
            return could_win and result.seconds > expected.latency * _SURPRISE

        # Trials that the first release stored have no step count, and are rerun only to confirm a winner.
        return [one for one in _ran(results) if one.trials == 1 and one.outcome.steps_run and is_one(one)]

    def _may_run(self, layout: Layout, results: Sequence[Result]) -> bool:
        """Whether a layout may fit: no smaller batch ran out of memory, and its corrected estimate fits."""
        siblings = _siblings(layout, results)
        if siblings[1:] and all(one.status.may_be_a_mishap for one in siblings):
            return False  # this TP and PP cannot run at all
        if any(one.status.is_too_large and one.layout.mbs < layout.mbs for one in siblings):
            return False
        ratio = next((one.peak_bytes / one.estimate.memory.total for one in siblings if one.peak_bytes), 1)
        ratio = 1 if self.fills_memory else ratio
        return self.plan.memory_verdict(self.plan.estimate(layout).memory.total * ratio)[0] is Status.OK

    def _is_smallest(self, layout: Layout) -> bool:
        return layout.mbs == min(self.plan.space["mbs"] or [1])

    def _prediction(self, layout: Layout, results: Sequence[Result]) -> _Prediction:
        timed, predicted = [result for result in results if result.step_time], self.plan.estimate(layout).step_time
        if not (siblings := _siblings(layout, timed)):
            ratio = statistics.median(map(_slowness, timed)) if timed else 1
            error_factor = _ERROR_ELSEWHERE if timed else _ERROR_UNTIMED
            is_owed_a_trial = self.exhaustive and self._is_smallest(layout)
            return _Prediction(layout, predicted * ratio, math.inf if is_owed_a_trial else error_factor)
        nearest = siblings[0]
        latency, error_factor = (
            predicted * _slowness(nearest),
            min(_ERROR_PER_DOUBLING ** _doublings(layout, nearest), _ERROR_ELSEWHERE),
        )
        error_factor *= 1 + 2 * nearest.time_error / nearest.seconds
        # Whatever the prediction says, a batch is never faster than a smaller one.
        floor = max((one.seconds - 2 * one.time_error for one in siblings if one.layout.mbs < layout.mbs), default=0)
        latency = max(latency, floor)
        return _Prediction(layout, latency, latency / max(latency / error_factor, floor))


def _after_an_error(layout: Layout, untried: Sequence[Layout], results: Sequence[Result]) -> Layout:
    """After errors with this TP and PP, tries the smallest batch, which is the cheapest test of whether it can run."""
    siblings = _siblings(layout, results)
    if not siblings or not all(one.status.may_be_a_mishap for one in siblings):
        return layout
    return min(one for one in untried if (one.tp, one.pp) == (layout.tp, layout.pp))


def _ran(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.status is Status.OK]


def _throughput(result: Result) -> float:
    return per_gpu(result.layout, result.seconds)


def _siblings(layout: Layout, results: Iterable[Result]) -> list[Result]:
    """The results with the same TP and PP, the nearest batch size first."""
    alike = (result for result in results if (result.layout.tp, result.layout.pp) == (layout.tp, layout.pp))
    return sorted(alike, key=lambda result: _doublings(layout, result))


def _doublings(layout: Layout, result: Result) -> float:
    return abs(math.log2(layout.mbs / result.layout.mbs))


def _slowness(result: Result) -> float:
    return result.seconds / result.estimate.step_time
