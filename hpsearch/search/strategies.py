"""The simple strategies for picking layouts. Each returns untried layouts, the most useful first."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import optuna

from hpsearch.core.knobs import SEARCHED
from hpsearch.core.layout import Layout
from hpsearch.core.result import Result
from hpsearch.core.trial import Status
from hpsearch.plan.shortlist import shortlist
from hpsearch.plan.training import TrainingPlan, base_of, with_checkpoints
from hpsearch.search.memory import ScaledMemory
from hpsearch.search.ranking import best_first

_ORDERS_AT_A_TIME = 256  # for a pruned plan; this is more than ever run at once


def grid(plan: TrainingPlan, results: Sequence[Result]) -> list[Layout]:
    """Every layout once, then each with more checkpointing, so that a trial limit drops the least promising."""
    belief, rounds = ScaledMemory(plan, results), []
    bases = plan.bases
    if plan.is_pruned:  # as far down the ranking as the search has come, and a little further
        tried = {base_of(result.layout) for result in results}
        ranked = _distinct(map(base_of, belief.fastest()))
        bases = [*islice((base for base in ranked if base not in tried), _ORDERS_AT_A_TIME), *sorted(tried)]
    for base in bases:
        if leanest := plan.fewest_that_fit(base, belief.fits):
            counts = [count for count in plan.counts(base) if count >= leanest.act_ckpt_layers]
            rounds += [(number, with_checkpoints(base, count)) for number, count in enumerate(counts)]
        needs_none = bool(leanest and not leanest.act_ckpt_layers)
        rounds += enumerate(filter(belief.fits, plan.selective(base)), needs_none)
    rounds.sort(key=lambda pair: (pair[0], plan.estimate(pair[1]).step_time))
    return _untried([layout for _, layout in rounds], results)


def tpe(plan: TrainingPlan, results: Sequence[Result]) -> list[Layout]:
    """Lets Optuna's TPE pick a value for each knob, and sorts the untried layouts by their distance from that point."""
    belief = ScaledMemory(plan, results)
    bases = shortlist(
        plan, [result.layout for result in best_first(results, plan.objective)], [result.layout for result in results]
    )
    choices = (layout for base in bases for layout in plan.choices(base, belief.fits))
    untried = _untried(sorted(choices, key=lambda layout: plan.estimate(layout).step_time), results)
    everything = [*untried, *(result.layout for result in results)]
    values = {knob.name: sorted(set(map(knob.value_in, everything))) for knob in SEARCHED}
    axes: dict[str, optuna.distributions.BaseDistribution] = {
        knob: optuna.distributions.IntDistribution(0, max(len(values[knob]) - 1, 0)) for knob in values
    }

    def position(layout: Layout) -> dict[str, int]:
        return {knob: values[knob].index(getattr(layout, knob)) for knob in values}

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=len(results)))
    for result in results:
        seconds = result.step_time if result.status is Status.OK else float("inf")
        study.add_trial(optuna.trial.create_trial(value=seconds, params=position(result.layout), distributions=axes))
    wish = study.ask(axes).params
    return sorted(untried, key=lambda layout: sum(abs(at - wish[knob]) for knob, at in position(layout).items()))


def confirming(plan: TrainingPlan, results: Sequence[Result], top_n: int) -> list[Layout]:
    """The layouts to trace. Times come from the cost model, so only its best few need to be shown to fit."""
    failed = {result.layout for result in results if result.status is not Status.OK}
    hopeful = (layout for layout in ScaledMemory(plan, results).fastest() if layout not in failed)
    return _untried(plan.different_first(hopeful, top_n), results)


def _distinct(layouts: Iterable[Layout]) -> Iterator[Layout]:
    seen = set[Layout]()
    for layout in layouts:
        if layout not in seen:
            seen.add(layout)
            yield layout


def _untried(layouts: list[Layout], results: Sequence[Result]) -> list[Layout]:
    tried = {result.layout for result in results}
    return [layout for layout in layouts if layout not in tried]
