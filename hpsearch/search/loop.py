"""The search loop: pick, run, store, and say why it stopped."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Protocol

from hpsearch.core.layout import Layout
from hpsearch.core.request import SearchLimits
from hpsearch.core.result import Result
from hpsearch.core.trial import Outcome, Source, Status, Trial
from hpsearch.plan.planner import Plan
from hpsearch.search.ranking import judge
from hpsearch.search.store import Store
from hpsearch.search.strategies import Strategy

_WORTH_RETRYING = (Status.ERROR, Status.TIMEOUT, Status.HOST_OOM)


class Progress(Protocol):
    def started(self, layouts: list[Layout]) -> None: ...

    def finished(self, number: int, result: Result) -> None: ...


def stored_results(plan: Plan, source: Source, store: Store, *, retry_failed: bool = False) -> list[Result]:
    """The latest trial of each layout, if the plan still offers it."""
    latest = {trial.layout: trial for trial in store.trials() if plan.offers(trial.layout)}
    results = [judge(plan, source, trial) for trial in latest.values()]
    return [result for result in results if not (retry_failed and result.status in _WORTH_RETRYING)]


@dataclass(frozen=True, kw_only=True)
class Search:
    plan: Plan
    source: Source
    strategy: Strategy
    limits: SearchLimits
    store: Store
    run_trial: Callable[[Layout], Outcome]
    progress: Progress
    at_once: int = 1  # more only for trials that are not timed

    def run(self, results: list[Result]) -> str:
        """Adds to `results` until there is a reason to stop, and returns that reason."""
        pool = ThreadPoolExecutor(self.at_once)
        try:
            while wanted := self.strategy(self.plan, results):
                if reason := self._limit_reached(results):
                    return reason
                batch = wanted[: min(self.at_once, self.limits.max_trials - len(results))]
                self.progress.started(batch)
                running = {pool.submit(self.run_trial, layout): layout for layout in batch}
                for future in as_completed(running):
                    trial = Trial(running[future], future.result())
                    self.store.add(trial)
                    results.append(judge(self.plan, self.source, trial))
                    self.progress.finished(len(results), results[-1])
            return "no untried layout is worth a trial"
        finally:
            pool.shutdown(wait=False)  # on Ctrl-C, closing the launcher is what ends a running trial

    def _limit_reached(self, results: list[Result]) -> str | None:
        if len(results) >= self.limits.max_trials:
            return f"limit_search_runs ({self.limits.max_trials}) is reached"
        if self.limits.max_gpu_hours is not None and self.source is Source.MEASURED:
            hours = sum(result.outcome.wall_seconds * result.layout.world_size for result in results) / 3600
            if hours >= self.limits.max_gpu_hours:
                return f"max_gpu_hours ({self.limits.max_gpu_hours:g}) is reached"
        return None
