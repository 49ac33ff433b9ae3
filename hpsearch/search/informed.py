"""Predicted rankings that state their uncertainty, and that lead with a layout that is likely to fit."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from hpsearch.core.layout import Layout
from hpsearch.core.observed import Observed, Posterior
from hpsearch.core.result import Result
from hpsearch.core.trial import Outcome, Source, Status, Trial
from hpsearch.plan.training import TrainingPlan
from hpsearch.search.learning import chance_to_fit, cost_of, observation_of, posteriors
from hpsearch.search.methods import Predicting
from hpsearch.search.ranking import judge_all

SAFE = 0.9  # the probability of fitting that a layout needs if no trial has run it
_WORTH_RESHARDING = 1.01
_DOUBTFUL_SHOWN = 3
_FASTEST = 150  # layouts considered at each of the memory limits below
_SHARES_OF_THE_LIMIT = (1, 0.9, 0.75)


@dataclass
class Cautious(Predicting):
    """Ranks by the cost model alone. Faster layouts that may not fit are listed apart from the ranking."""

    plan: TrainingPlan
    top_n: int | None = field(kw_only=True)

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        plan, fitting, doubtful = self.plan, [row.layout for row in self.plan.fitting], list[Layout]()
        if fitting and not self._is_safe(fitting[0]) and (safest := next(plan.fastest(self._is_safe), None)):
            seconds = plan.estimate(safest).step_time
            doubtful = [layout for layout in fitting if plan.estimate(layout).step_time < seconds]
            fitting = [safest, *fitting[len(doubtful) :]]
        ranked, doubtful = plan.different_first(fitting, self.top_n), plan.different_first(doubtful, _DOUBTFUL_SHOWN)
        results = self._with_posteriors([*ranked, *doubtful])
        return [*results[: len(ranked)], *map(_set_aside, results[len(ranked) :])]

    def winner(self) -> Result | None:
        """The first entry of `results`, found without estimating the other layouts."""
        if best := self.plan.best():
            return self._with_posteriors(
                [best if self._is_safe(best) else next(self.plan.fastest(self._is_safe), best)]
            )[0]
        return None

    def _with_posteriors(self, layouts: Sequence[Layout]) -> list[Result]:
        results = judge_all(self.plan, Source.PREDICTED, (Trial(layout, Outcome(Status.OK)) for layout in layouts))
        found = posteriors([(self.plan.cost, layout) for layout in layouts], ()) if layouts else []
        return [replace(result, posterior=posterior) for result, posterior in zip(results, found, strict=True)]

    def _is_safe(self, layout: Layout) -> bool:
        return self.plan.cost.fits(layout, self.plan.memory_limit) and chance_to_fit(self.plan.cost, layout) >= SAFE


@dataclass
class Informed(Predicting):
    """Ranks with the help of the user's own layout and of their observed runs."""

    plan: TrainingPlan
    observed: Sequence[Observed] = field(kw_only=True)

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        """Layouts that may not fit are left unranked, as long as a safer one remains."""
        layouts = self._layouts
        found = posteriors([(self.plan.cost, layout) for layout in layouts], self.observed) if layouts else []
        least = min(SAFE, max((posterior.fit_chance for posterior in found), default=0))
        results = [self._result(layout, posterior, least) for layout, posterior in zip(layouts, found, strict=True)]
        results = self._without_needless_resharding(results)
        best = min((one.seconds for one in results if one.status is Status.OK), default=0)
        return [
            one
            for one in results
            if one.status is Status.OK
            or one.layout == self.plan.space.baseline
            or (one.seconds < best and _may_fit(one))
        ]

    def _without_needless_resharding(self, results: list[Result]) -> list[Result]:
        """Drops other ZeRO stages that gain little, since changing the stage may invalidate saved checkpoints."""
        if not (baseline := self.plan.space.baseline):
            return results
        stage = baseline.zero_stage
        times = {
            one.layout: one.seconds for one in results if one.status is Status.OK and one.layout.zero_stage == stage
        }
        return [
            one
            for one in results
            if one.layout.zero_stage == stage
            or one.seconds * _WORTH_RESHARDING < times.get(one.layout.but(zero_stage=stage), math.inf)
        ]

    @cached_property
    def _layouts(self) -> list[Layout]:
        plan, baseline = self.plan, self.plan.space.baseline
        error = self._memory_error()
        limits = (plan.memory_limit * share / error for share in _SHARES_OF_THE_LIMIT)
        fastest = (layout for limit in limits for layout in islice(plan.fastest(limit=limit), _FASTEST))
        return list(dict.fromkeys([*([baseline] if baseline else []), *fastest]))

    def _memory_error(self) -> float:
        """The median ratio of observed to predicted peak memory."""
        ratios = []
        for run in self.observed:
            if share := observation_of(0, run, cost := cost_of(run, self.plan.cost)).peak_bytes:
                predicted = cost.fullest(run.layout)[1].total
                ratios.append(share * run.job.hardware.device.memory_bytes / predicted)
        return statistics.median(ratios or [1])

    def _result(self, layout: Layout, posterior: Posterior, least_chance: float) -> Result:
        plan = self.plan
        status, message = plan.memory_verdict(posterior.peak_bytes)
        if status is Status.OK and posterior.fit_chance < least_chance:
            status, message = Status.NO_HEADROOM, _fit_message(posterior)
        own = [run for run in self.observed if (run.job, run.layout) == (plan.job, layout)]
        if any(run.ran_out_of_memory for run in own):
            status, message = Status.OOM, "it was seen to run out of memory"
        elif layout == plan.space.baseline:  # the user already runs it, whatever is predicted
            status, message = Status.OK, ""
        timed = [run.seconds for run in own if run.seconds]
        return Result(
            layout=layout,
            source=Source.MEASURED if timed else Source.PREDICTED,
            status=status,
            message=message,
            step_time=statistics.fmean(timed or [posterior.seconds]),
            peak_bytes=posterior.peak_bytes,
            outcome=Outcome(Status.OK),
            estimate=plan.estimate(layout),
            posterior=posterior,
        )


def _set_aside(result: Result) -> Result:
    assert result.posterior
    return replace(result, status=Status.NO_HEADROOM, message=_fit_message(result.posterior))


def _fit_message(posterior: Posterior) -> str:
    return f"its chance to fit is {math.floor(100 * posterior.fit_chance)}%"


def _may_fit(result: Result) -> bool:
    return result.posterior is not None and result.posterior.fit_chance >= 1 - SAFE
