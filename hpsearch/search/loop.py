"""The search loop: pick, run, store, and say why it stopped."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Protocol

from hpsearch.core.request import SearchLimits
from hpsearch.core.result import Result
from hpsearch.core.trial import Order, Outcome, Trial
from hpsearch.search.methods import Method
from hpsearch.search.store import Store


class Progress(Protocol):
    def started(self, orders: list[Order]) -> None: ...

    def finished(self, number: int, trial: Trial, results: Sequence[Result]) -> None: ...


def stored_trials(store: Store, method: Method, *, retry_failed: bool = False) -> list[Trial]:
    """Those that still count. A failure that is worth retrying no longer does once it has been retried."""
    trials = store.trials()
    latest = {trial.layout: trial for trial in trials}

    def is_void(trial: Trial) -> bool:
        return trial.outcome.status.may_be_a_mishap and (retry_failed or trial is not latest[trial.layout])

    return method.usable([trial for trial in trials if not is_void(trial)])


def device_hours(trials: Sequence[Trial]) -> float:
    return sum(trial.outcome.wall_seconds * trial.outcome.devices for trial in trials) / 3600


@dataclass(frozen=True, kw_only=True)
class Search:
    method: Method
    limits: SearchLimits
    store: Store
    run_trial: Callable[[Order], Outcome]
    progress: Progress
    at_once: int = 1  # more only for trials that are not timed: timed ones would disturb each other

    def run(self, trials: list[Trial]) -> str:
        """Adds to `trials` until there is a reason to stop, and returns that reason."""
        pool = ThreadPoolExecutor(self.at_once)
        try:
            while wanted := self.method.orders(trials, left := self.limits.max_trials - len(trials)):
                if left <= 0:
                    return f"limit_search_runs ({self.limits.max_trials}) is reached"
                if self.limits.max_gpu_hours is not None and device_hours(trials) >= self.limits.max_gpu_hours:
                    return f"max_gpu_hours ({self.limits.max_gpu_hours:g}) is reached"
                batch = wanted[: min(self.at_once, left)]
                self.progress.started(batch)
                running = {pool.submit(self.run_trial, order): order for order in batch}
                for future in as_completed(running):
                    trials.append(Trial(running[future].layout, future.result()))
                    self.store.add(trials[-1])
                    self.progress.finished(len(trials), trials[-1], self.method.results(trials))
            return self.method.when_done
        finally:
            pool.shutdown(wait=False)  # on Ctrl-C, closing the launcher is what ends a running trial
