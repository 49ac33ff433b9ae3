"""For each source of evidence, decides which trials to run and what they say about the job's layouts."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from hpsearch.core.layout import Layout
from hpsearch.core.observed import Observed
from hpsearch.core.request import StrategyName
from hpsearch.core.result import Result, Untried
from hpsearch.core.trial import Order, Outcome, Source, Status, Trial
from hpsearch.cost.model import timing_key
from hpsearch.plan.base import Plan
from hpsearch.plan.training import TrainingPlan
from hpsearch.search import reruns
from hpsearch.search.guided import Guided
from hpsearch.search.ranking import best_first, judge_all
from hpsearch.search.runs import steps_needed
from hpsearch.search.strategies import confirming, grid, tpe

Strategy = Callable[[Sequence[Result]], list[Order]]

_STEPS_TO_SPARE = 6
_SLICE_LAYERS = 2
_SLICE_BYTES_PER_PARAMETER = 26  # unsharded state, and the copies that end a step


class Method(Protocol):
    """A method keeps no state between calls except caches, so a resumed search continues as it would have."""

    when_done: str  # why the search stops once there are no orders

    def usable(self, stored: Sequence[Trial]) -> list[Trial]: ...

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        """The trials to run next, the most useful first."""

    def results(self, trials: Sequence[Trial]) -> list[Result]: ...

    def untried(self, results: Sequence[Result]) -> list[Untried] | None:
        """The kinds of layout that were never timed, or None if this method's trials do not measure time."""
        return None


def method_for(
    plan: TrainingPlan, source: Source, strategy: StrategyName, top_n: int, observed: Sequence[Observed] = ()
) -> Method:
    if source is Source.MEASURED:
        return _measuring(plan, strategy, observed)
    if source is Source.PREDICTED:
        return Predicting(plan)
    return Slicing(plan) if source is Source.PROFILED else Tracing(plan, top_n)


def _measuring(plan: TrainingPlan, strategy: StrategyName, observed: Sequence[Observed]) -> "Measuring":
    guided, pick = Guided(plan, observed), grid if strategy == "grid" else tpe
    if strategy == "guided":
        return Measuring(plan, guided, guided.untried, "no untried layout is likely to win", takes_short_cuts=True)
    return Measuring(
        plan, lambda results: [Order(one) for one in pick(plan, results)], guided.untried, "nothing is left to try"
    )


@dataclass
class Measuring(Method):
    """Screens the layouts that its strategy picks, and then confirms the best."""

    plan: Plan
    strategy: Strategy
    untried_kinds: Callable[[Sequence[Result]], list[Untried]]
    when_done: str
    takes_short_cuts: bool = False  # if set, it also accepts trials that were stopped early or shortened

    def usable(self, stored: Sequence[Trial]) -> list[Trial]:
        trials = [trial for trial in stored if self.plan.offers(trial.layout)]
        if self.takes_short_cuts:
            return trials
        return [t for t in trials if t.outcome.status is not Status.PRUNED and not t.outcome.extrapolated]

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        results, objective = self.results(trials), self.plan.objective
        leader = next(iter(best_first(results, objective)), None)
        if leader and leader.outcome.extrapolated and trials_left == 1:  # row 1 should have run a whole step
            return [Order(leader.layout, is_long=True)]
        wanted = (
            self._baseline_first(results)
            or reruns.after_a_crash(results, objective)
            or self.strategy(results)
            or reruns.to_confirm(results, objective)
            or reruns.to_settle(results, objective)
        )
        return with_enough_steps(wanted, trials, results)

    def _baseline_first(self, results: Sequence[Result]) -> list[Order]:
        baseline = self.plan.space.baseline
        return [Order(baseline)] if baseline and all(result.layout != baseline for result in results) else []

    def untried(self, results: Sequence[Result]) -> list[Untried]:
        return self.untried_kinds(results)

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        return judge_all(self.plan, Source.MEASURED, trials)


def with_enough_steps(orders: Sequence[Order], trials: Sequence[Trial], results: Sequence[Result]) -> list[Order]:
    """Makes trials long until one has shown how long this trainer warms up, and some layout has succeeded."""
    runs = [trial.outcome for trial in trials]
    has_settled = any(run.is_long for run in runs) and any(one.status is Status.OK for one in results)
    min_steps = (needed := steps_needed(runs)) and needed + _STEPS_TO_SPARE
    return [replace(order, min_steps=min_steps, is_long=order.is_long or not has_settled) for order in orders]


@dataclass
class Tracing(Method):
    plan: TrainingPlan
    top_n: int
    when_done: str = "the best-predicted layouts have been traced"

    def usable(self, stored: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in stored if self.plan.offers(trial.layout)]

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        return [Order(layout) for layout in confirming(self.plan, self.results(trials), self.top_n)]

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        return judge_all(self.plan, Source.TRACED, trials)


@dataclass
class Predicting(Method):
    """Ranks by predictions, for a trainer that can neither run here nor be traced."""

    plan: Plan
    when_done: str = "nothing can be run here"

    def usable(self, stored: Sequence[Trial]) -> list[Trial]:
        return []

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        return []

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        return judge_all(
            self.plan, Source.PREDICTED, (Trial(row.layout, Outcome(Status.OK)) for row in self.plan.fitting)
        )


class Slicing(Method):
    """Each trial times a slice on one GPU: a rank's share of a micro-batch, shared by layouts of one TP, MBS and EP."""

    when_done = "every TP and micro-batch size has been timed"

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._best_of_slice = {self.slice_of(layout): layout for layout in plan.best_of_each_slice()}

    def slice_of(self, layout: Layout) -> Layout:
        kinds = (plain for plain, _ in self._plan.cost.pieces(layout).layers)
        per_layer = max(layer.parameters * _SLICE_BYTES_PER_PARAMETER + layer.saved + layer.scratch for layer in kinds)
        layers = _SLICE_LAYERS if _SLICE_LAYERS * per_layer < self._plan.memory_limit / 1.2 else 1
        tp, mbs, ep = timing_key(layout)
        return Layout(tp=tp, dp=ep, ep=ep, mbs=mbs, sequence_parallel=layout.sequence_parallel, stage_layers=(layers,))

    def usable(self, stored: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in stored if trial.layout in self._best_of_slice]

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        timed = {trial.layout for trial in trials}
        return [Order(part) for part in self._best_of_slice if part not in timed]

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        """The results of every fitting layout whose slice was timed, and of the best layout of each failed slice."""
        outcomes = {trial.layout: trial.outcome for trial in trials}
        timed = {timing_key(part): outcome.pieces for part, outcome in outcomes.items() if outcome.pieces}
        if timed:  # handling is a small, noisy difference of two timings, so all slices share the median
            handling = statistics.median(pieces.handling_per_parameter for pieces in timed.values())
            timed = {key: replace(pieces, handling_per_parameter=handling) for key, pieces in timed.items()}
        cost = self._plan.cost.with_timings(timed)

        def result(layout: Layout, outcome: Outcome) -> Result:
            estimate = self._plan.estimate(layout)
            return Result(
                layout=layout,
                source=Source.PROFILED,
                status=outcome.status,
                message=outcome.message and f"its single-GPU profile failed: {outcome.message}",
                step_time=sum(cost.step_time(layout)) if outcome.pieces else None,
                peak_bytes=estimate.memory.total,
                outcome=outcome,
                estimate=estimate,
            )

        fitting = self._plan.fitting_when_timed(timed)
        failed = [self._best_of_slice[part] for part, outcome in outcomes.items() if not outcome.pieces]
        return [result(layout, outcomes[self.slice_of(layout)]) for layout in (*fitting, *failed)]
