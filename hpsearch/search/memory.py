"""Decides from the trials so far whether each layout fits. The guided search uses probabilities instead."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result
from hpsearch.core.trial import Status
from hpsearch.plan.training import TrainingPlan, base_of

_STEPS = 8  # the memory limit moves in steps of 1/8 of a GPU, so that the plan can reuse its cached results


class ScaledMemory:
    """The cost model's memory, scaled by the trials of the same layout, or by all trials if there are none."""

    def __init__(self, plan: TrainingPlan, results: Sequence[Result]) -> None:
        self._plan = plan
        self._tried: dict[Layout, list[Result]] = defaultdict(list)
        for result in results:
            self._tried[base_of(result.layout)].append(result)
        self._ratio = _ratio(results) or 1.0

    def fastest(self) -> Iterator[Layout]:
        """Yields each layout with the fewest checkpointed layers that should fit, or as listed, fastest first."""
        plan = self._plan
        # Nothing that is believed to fit is predicted to need more than this.
        ratio = min([self._ratio, *filter(None, map(_ratio, self._tried.values()))])
        ran = (result for results in self._tried.values() for result in results if result.status is Status.OK)
        most = max([1 / ratio, *(result.estimate.memory.total / plan.memory_limit for result in ran)])
        return plan.fastest(self.fits, plan.memory_limit * math.ceil(most * _STEPS) / _STEPS)

    def fits(self, layout: Layout) -> bool:
        siblings = self._tried.get(base_of(layout), [])
        for sibling in siblings:
            if sibling.status.is_too_large and _recomputes_all_of(sibling.layout, layout):
                return False
            if sibling.status is Status.OK and _recomputes_all_of(layout, sibling.layout):
                return True
        return self._plan.estimate(layout).memory.total * (_ratio(siblings) or self._ratio) <= self._plan.memory_limit


def _recomputes_all_of(one: Layout, other: Layout) -> bool:
    return one.act_ckpt_layers >= other.act_ckpt_layers and not other.recompute & ~one.recompute


def _ratio(results: Sequence[Result]) -> float | None:
    ratios = [result.peak_bytes / result.estimate.memory.total for result in results if result.peak_bytes]
    return statistics.median(ratios) if ratios else None
