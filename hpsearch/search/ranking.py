"""Turns trials into a ranking."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hpsearch.core.layout import Layout
from hpsearch.core.objective import Objective
from hpsearch.core.result import Ranking, Result
from hpsearch.core.trial import Outcome, Source, Status, Trial
from hpsearch.core.units import readable
from hpsearch.plan.base import Plan
from hpsearch.search import soundness
from hpsearch.search.runs import Measurement, measure, steps_needed

_TIMED = (Status.OK, Status.PRUNED)


def judge_all(plan: Plan, source: Source, trials: Iterable[Trial]) -> list[Result]:
    """One result for each layout, in the order in which they were first tried."""
    outcomes: dict[Layout, list[Outcome]] = defaultdict(list)
    for trial in trials:
        outcomes[trial.layout].append(trial.outcome)
    if source is not Source.MEASURED:
        return [_judge(plan, source, layout, seen, None) for layout, seen in outcomes.items()]
    measurements = measure(outcomes)
    results = [_judge(plan, source, layout, seen, measurements.get(layout)) for layout, seen in outcomes.items()]
    return soundness.allowing_for_ignored_knobs(results, plan)


def _judge(plan: Plan, source: Source, layout: Layout, seen: Sequence[Outcome], measured: Measurement | None) -> Result:
    """Judges one layout. The memory verdict is not stored, so changing the headroom needs no new trial."""
    estimate, failure = plan.estimate(layout), _failure(seen)
    outcome = failure or _merged(seen, measured.runs if measured else seen)
    peak: float | None = outcome.device_bytes
    if peak is None and outcome.allocated_bytes is not None:  # a trace sees tensors, but no allocator or context
        peak = outcome.allocated_bytes + estimate.memory.slack + estimate.memory.context
    if source is Source.PREDICTED:
        peak = estimate.memory.total
    elif peak is not None:
        peak += plan.imbalance_bytes(layout)
    status, message = outcome.status, outcome.message
    if status is Status.OK and layout != plan.space.baseline:  # the user already runs the baseline as it is
        status, message = (status, message) if peak is None else plan.memory_verdict(peak)
        if status is Status.OK and not plan.space.has_even_samples and estimate.memory.total > plan.memory_limit:
            need = f"it is predicted to need {readable(estimate.memory.total)} with samples of full length"
            status, message = Status.NO_HEADROOM, f"{need}, which a short trial may never see"
    if not failure and (
        growth := next(filter(None, (soundness.memory_growth(run, plan.capacity) for run in seen)), None)
    ):
        status, message = Status.MEMORY_GROWTH, growth
    is_modelled = source is not Source.MEASURED and outcome.status is Status.OK
    result = Result(
        layout=layout,
        source=source,
        status=status,
        message=message,
        step_time=estimate.step_time if is_modelled else None,
        trials=len(seen),
        crashes=sum(run.status.may_be_a_mishap for run in seen),
        peak_bytes=peak,
        outcome=outcome,
        estimate=estimate,
    )
    if failure or not measured:
        return result
    return replace(
        result,
        step_time=measured.seconds,
        time_error=measured.standard_error,
        error_bar=measured.error_bar,
        runs=len(measured.runs),
        is_confirmed=measured.is_confirmed,
    )


def _failure(seen: Sequence[Outcome]) -> Outcome | None:
    """The failure that counts, if any. An OOM or a divergence is final, but a later success cancels a crash."""
    lasting = [run for run in seen if run.status not in _TIMED and not run.status.may_be_a_mishap]
    return lasting[-1] if lasting else seen[-1] if seen[-1].status.may_be_a_mishap else None


def _merged(seen: Sequence[Outcome], counted: Sequence[Outcome]) -> Outcome:
    """Merges a layout's runs: the times of those that count, and the highest peak memory of any."""
    timed = [run for run in seen if run.status in _TIMED]
    finished = [run for run in timed if run.status is Status.OK] or timed[-1:]
    return replace(
        max(finished, key=lambda run: (run.device_bytes or 0, run.allocated_bytes or 0, run.steps_run)),
        step_times=tuple(seconds for run in counted for seconds in run.step_times),
        first_token_times=tuple(seconds for run in counted for seconds in run.first_token_times),
        extrapolated=counted[-1].extrapolated,
        steps_run=max(run.steps_run for run in counted),
        steps_needed=steps_needed(counted),
    )


def best_first(results: Iterable[Result], objective: Objective) -> list[Result]:
    """The successful results that meet the objective's limit, best first."""
    within = (one for one in results if one.status is Status.OK and objective.shortfall(one) <= 1)
    return sorted(
        within,
        key=lambda one: (
            one.cost(objective),
            round(objective.shortfall(one), 1),
            one.seconds,
            one.peak_bytes or 0,
            one.layout,
        ),
    )


def rank(plan: Plan, source: Source, results: Sequence[Result], top_n: int | None) -> Ranking:
    ranking = _ranking(plan, source, best_first(results, plan.objective), results, top_n)
    if source is not Source.MEASURED:
        return ranking
    # Under reinforcement learning, each layout samples its own data.
    has_same_data = not plan.job.finetuning or plan.job.finetuning.objective in ("lm", "sft", "dpo")
    warnings = soundness.warnings(results, next(iter(ranking.ranked), None), has_same_data)
    variants = {one.layout for one in ranking.ranked[2:]} if top_n and len(ranking.ranked) > top_n else set()
    variants -= set(plan.different_first((one.layout for one in ranking.ranked), top_n))
    return replace(ranking, warnings=tuple(warnings), variants=frozenset(variants))


def rank_as_planned(plan: Plan, top_n: int | None) -> Ranking:
    """A predicted ranking in the order of the plan's candidates, which also decides ties."""
    best = plan.different_first((row.layout for row in plan.fitting), top_n)
    trials = (Trial(layout, Outcome(Status.OK)) for layout in best)
    results = judge_all(plan, Source.PREDICTED, trials)
    within = [result for result in results if plan.objective.shortfall(result) <= 1]
    return _ranking(plan, Source.PREDICTED, within, results, top_n)


def in_order(plan: Plan, results: Sequence[Result], top_n: int | None) -> Ranking:
    """A ranking of predictions that are already sorted. Ties keep their order."""
    return _ranking(plan, Source.PREDICTED, [one for one in results if one.status is Status.OK], results, top_n)


def _ranking(plan: Plan, source: Source, ranked: list[Result], results: Sequence[Result], top_n: int | None) -> Ranking:
    """Keeps every measured row. Of other rows it keeps the best `top_n`, or all if that is None."""
    if source is not Source.MEASURED:
        kept = set(plan.different_first((result.layout for result in ranked), top_n)) | {plan.space.baseline}
        ranked = [result for result in ranked if result.layout in kept]
    late = (one for one in results if one.status is Status.OK and plan.objective.shortfall(one) > 1)
    failed = (result for result in results if result.status is not Status.OK)
    return Ranking(
        source, plan.objective, tuple(ranked), tuple(sorted(late, key=plan.objective.shortfall)), tuple(failed)
    )
