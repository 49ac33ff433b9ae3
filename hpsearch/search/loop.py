"""The search loop: pick, run, store, and say why it stopped."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Protocol

from hpsearch.core.request import SearchLimits
from hpsearch.core.result import Result
from hpsearch.core.trial import Order, Outcome, Status, Trial
from hpsearch.plan.base import Plan
from hpsearch.search.methods import Method
from hpsearch.search.store import Store

_NEWS_SECONDS = 120


class Progress(Protocol):
    def started(self, orders: list[Order], in_line: int) -> None:
        """`in_line` is the number of further trials that are currently planned."""

    def waiting(self) -> None: ...

    def finished(self, number: int, trial: Trial, results: Sequence[Result]) -> None: ...


def stored_trials(store: Store, method: Method, *, retry_failed: bool = False, time_limit: float = 0) -> list[Trial]:
    """The stored trials that still count.

    Transient failures are dropped if `retry_failed` is set, and timeouts are dropped if the time limit has been raised.
    """

    def is_void(outcome: Outcome) -> bool:
        return outcome.status.may_be_a_mishap and (retry_failed or (outcome.time_limit or math.inf) < time_limit)

    return method.usable([trial for trial in store.trials() if not is_void(trial.outcome)])


def device_hours(trials: Sequence[Trial]) -> float:
    return sum(trial.outcome.wall_seconds * trial.outcome.devices for trial in trials) / 3600


@dataclass(frozen=True, kw_only=True)
class Loop:
    method: Method
    limits: SearchLimits
    store: Store
    run_trial: Callable[[Order], Outcome]
    progress: Progress
    at_once: int = 1  # above 1 only if trials cannot disturb each other
    imagine: Callable[[Order, Sequence[Trial]], Trial] | None = None  # guesses how a running trial will end

    def run(self, trials: list[Trial], under_way: Sequence[Order] = ()) -> str:
        """Adds to `trials` until there is a reason to stop, and returns that reason."""
        pool = ThreadPoolExecutor(max(self.at_once, len(under_way)))
        running: dict[Future[Outcome], Order] = {pool.submit(self.run_trial, order): order for order in under_way}
        try:
            while True:
                wanted: list[Order] = []
                while len(running) < self.at_once and (wanted := self._wanted(trials, list(running.values()))):
                    if limit := self._limit_reached(trials, len(running)):
                        if not running:
                            return limit
                        break
                    running[pool.submit(self.run_trial, wanted[0])] = wanted[0]
                if not running:
                    return self.method.when_done
                in_line = min(len(wanted) - 1, self.limits.max_trials - len(trials) - len(running))
                self.progress.started(list(running.values()), max(in_line, 0))
                for future in sorted(self._first_to_end(running), key=lambda future: future.exception() is not None):
                    trials.append(Trial(running.pop(future).layout, future.result()))
                    self.store.add(trials[-1])
                    self.progress.finished(len(trials), trials[-1], self.method.results(trials))
        finally:
            pool.shutdown(wait=False)  # on Ctrl-C, closing the launcher is what ends a running trial

    def _first_to_end(self, running: Collection[Future[Outcome]]) -> set[Future[Outcome]]:
        """Wakes every second, because a Ctrl-C that the kernel hands to a trial's thread does not end this wait."""
        seconds = 0
        while not (done := wait(running, 1, FIRST_COMPLETED).done):
            seconds += 1
            if seconds % _NEWS_SECONDS == 0:
                self.progress.waiting()
        return done

    def _wanted(self, trials: Sequence[Trial], running: Sequence[Order]) -> list[Order]:
        left = self.limits.max_trials - len(trials) - len(running)
        if not running:
            return self.method.orders(trials, left)
        # While trials are running, only new layouts are started, and none is stopped early based on a guessed time.
        taken = {trial.layout for trial in trials} | {order.layout for order in running}
        imagined = [self.imagine(order, trials) for order in running] if self.imagine else []
        wanted = (order for order in self.method.orders([*trials, *imagined], left) if order.layout not in taken)
        return [replace(order, prune_above=None) for order in wanted]

    def _limit_reached(self, trials: Sequence[Trial], running: int) -> str | None:
        limits = self.limits
        if len(trials) + running >= limits.max_trials:
            return f"limit_search_runs ({limits.max_trials}) is reached"
        if limits.max_gpu_hours is not None and device_hours(trials) >= limits.max_gpu_hours:
            return f"max_gpu_hours ({limits.max_gpu_hours:g}) is reached"
        return None


def as_predicted(plan: Plan, order: Order, trials: Sequence[Trial]) -> Trial:
    """Guesses that a trial succeeds, at its predicted time scaled by the trials so far."""
    timed = [(trial.outcome.step_time, trial.layout) for trial in trials]
    ratios = [seconds / plan.estimate(layout).step_time for seconds, layout in timed if seconds]
    seconds = plan.estimate(order.layout).step_time * statistics.median(ratios or [1])
    return Trial(order.layout, Outcome(Status.OK, step_times=(seconds, seconds), is_long=order.is_long))
