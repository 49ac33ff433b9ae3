"""Runs a search's trials, by joining the backend's launcher, the trainer's engine and the search loop."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from hpsearch.actions.budget import show_cost
from hpsearch.backends.launch import Launcher
from hpsearch.backends.registry import BACKENDS
from hpsearch.config.extras import require
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.libraries import OLDEST
from hpsearch.core.protocol import read_message
from hpsearch.core.request import SearchLimits
from hpsearch.core.trial import Order, Outcome, Source, Trial
from hpsearch.core.units import counted
from hpsearch.plan.base import Plan
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.progress import LiveProgress
from hpsearch.report.search import WHAT_RUNS
from hpsearch.report.terminal import say
from hpsearch.search.loop import Loop, as_predicted, device_hours
from hpsearch.search.methods import Method
from hpsearch.search.store import Store
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.attempts import ORDER_FILE, Attempts, Engine
from hpsearch.trainers.own_job import OwnJob


def engine_for(job: Job, testbed: Testbed, source: Source, launcher: Launcher, cache: Path) -> Engine:
    trainer = testbed.trainer
    if testbed.runs_this_python:
        extras = [library for library in trainer.libraries(job) if library not in OLDEST]
        require(f"This workload on {trainer.timed_with}", "finetune", *extras)
    attempts = Attempts(launcher, testbed.backend_for(source).cluster, trainer.recipe.extra_knobs)
    return trainer.engine(job, source, testbed.settings, attempts, cache)


def show_evidence(source: Source, why: str, stored: int) -> None:
    say(f"The results will be {source}, since {why}. {WHAT_RUNS[source]}")
    if stored:
        say(f"Resuming after {counted(stored, 'stored trial')}.")


def show_what_trials_run(own: OwnJob, testbed: Testbed) -> None:
    say(f"A trial runs only these lines of {own.path}, with its own layout and without checkpoints or trackers:")
    for line in (*testbed.backend.cluster.setup, *own.recipe.setup, shlex.join(own.recipe.command)):
        say(f"  {line}")


@dataclass(frozen=True, kw_only=True)
class Trials:
    testbed: Testbed
    source: Source
    limits: SearchLimits
    folder: ResultsFolder
    fingerprint: str
    plan: Plan
    method: Method
    store: Store
    logs_name: Callable[[Layout], str]
    progress: LiveProgress
    price: float | None = None

    def run(self, trials: list[Trial], local: Launcher) -> None:
        """Runs new trials, and adds them to the stored ones in `trials`."""
        source, folder, at_once = self.source, self.folder, self.testbed.at_once(self.source)
        under_way = self._jobs_to_rejoin()
        rejoining = dict(under_way)
        if self.testbed.backend_for(source).is_remote and (
            orders := self.method.orders(trials, self.limits.max_trials)
        ):
            show_cost(
                self.plan, source, self.limits, self.testbed.settings, trials, orders[0].layout, at_once, self.price
            )

        def run_trial(engine: Engine, order: Order) -> Outcome:
            logs = folder.logs / self.logs_name(order.layout)
            folder.claim([logs], self.fingerprint)
            if earlier_runs := sum(trial.layout == order.layout for trial in trials):
                logs /= f"run{earlier_runs + 1}"
            estimate = None if source is Source.PROFILED else self.plan.estimate(order.layout)
            return engine.run(order, estimate, rejoining.pop(order, logs))

        with self._open_engine(local) as engine, self.progress:
            stop = Loop(
                method=self.method,
                limits=self.limits,
                store=self.store,
                run_trial=partial(run_trial, engine),
                progress=self.progress,
                at_once=at_once,
                imagine=partial(as_predicted, self.plan) if source is Source.MEASURED else None,
            ).run(trials, list(under_way))
        on_gpus = self.plan.job.hardware.device.kind == "cuda" and source is not Source.TRACED
        cost = f" and {device_hours(trials):.3g} GPU-hours" if on_gpus else ""
        repeats = sum(trial.outcome.attempts - 1 for trial in trials)
        repeated = f" (and {counted(repeats, 'repeat')} after faults)" * bool(repeats)
        say(f"Stopped after {counted(len(trials), 'trial')}{repeated}{cost}: {stop}.")

    @contextmanager
    def _open_engine(self, local: Launcher) -> Iterator[Engine]:
        with self.testbed.backend_for(self.source).launcher(local, say) as launcher:
            yield engine_for(self.plan.job, self.testbed, self.source, launcher, self.folder.compiled)

    def _jobs_to_rejoin(self) -> dict[Order, Path]:
        """The jobs that a killed run of this search left, with their folders. Other searches' jobs are cancelled."""
        folder, ours, cancelled, in_use = self.folder, {}, 0, self.testbed.backend_for(self.source)
        for backend in (one for one in BACKENDS.values() if one.name in self.testbed.machine.backends):
            for logs in backend.left_over(folder.logs):
                order, owner = _order_in(logs), folder.owner_of(folder.logs / logs.relative_to(folder.logs).parts[0])
                if order and isinstance(in_use, backend) and in_use.submits_jobs and owner == self.fingerprint:
                    ours[order] = logs
                else:
                    cancelled += backend.cancel_left_over(logs)
        if cancelled:
            say(f"Cancelled {counted(cancelled, 'job')} that a different search left in this folder.")
        return ours


def _order_in(logs: Path) -> Order | None:
    try:
        return read_message(logs / ORDER_FILE, Order)
    except (OSError, ValidationError):
        return None
