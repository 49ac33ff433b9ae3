"""From trials to a ranking."""

from collections.abc import Iterable

from hpsearch.core.result import Ranking, Result
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.plan.planner import Plan, base_of


def judge(plan: Plan, source: Source, trial: Trial) -> Result:
    """Headroom is judged here and not stored, so changing it needs no new trial."""
    outcome, estimate = trial.outcome, plan.estimate(trial.layout)
    peak: float | None = outcome.device_bytes
    if peak is None and outcome.allocated_bytes is not None:  # a trace sees tensors, but no allocator or context
        peak = outcome.allocated_bytes + estimate.memory.slack + estimate.memory.context
    status, message = outcome.status, outcome.message
    if status is Status.OK and peak is not None:
        status, message = plan.memory_verdict(peak)
    modelled = estimate.step_time if outcome.status is Status.OK else None
    return Result(
        layout=trial.layout,
        source=source,
        status=status,
        message=message,
        step_time=outcome.step_time if source is Source.MEASURED else modelled,
        peak_bytes=peak,
        outcome=outcome,
        estimate=estimate,
    )


def rank(plan: Plan, source: Source, results: Iterable[Result], top_n: int) -> Ranking:
    results = list(results)
    ranked = sorted((r for r in results if r.status is Status.OK), key=lambda r: (r.step_time, r.peak_bytes, r.layout))
    if source is not Source.MEASURED:
        if plan.space.act_ckpt_layers is None:  # more checkpointing than a layout needs is not another choice
            fastest_of_base: dict[object, Result] = {}
            for result in ranked:
                fastest_of_base.setdefault(base_of(result.layout), result)
            ranked = list(fastest_of_base.values())
        ranked = ranked[:top_n]
    return Ranking(source, tuple(ranked), tuple(result for result in results if result.status is not Status.OK))
