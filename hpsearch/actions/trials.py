"""Runs a search's trials: the launcher for its cluster, its engine on that, and the loop over both."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpsearch.actions.engines import identity_of
from hpsearch.core.cluster import Cluster
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import read_message
from hpsearch.core.request import Request
from hpsearch.core.trial import Order, Outcome, Source, Trial
from hpsearch.core.units import GIB, counted
from hpsearch.engines.attempts import ORDER_FILE, Engine, time_limit
from hpsearch.launchers.launch import Launcher
from hpsearch.launchers.slurm.jobs import JobLauncher, cancel_left_over, left_over
from hpsearch.launchers.slurm.steps import StepLauncher
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.progress import LiveProgress
from hpsearch.report.terminal import figure, say
from hpsearch.search.loop import Search, as_predicted, device_hours
from hpsearch.search.methods import Method
from hpsearch.search.ranking import Expectations
from hpsearch.search.store import STORE_FILE, Store

_MOST_TRACES_AT_ONCE = 4
_BYTES_PER_TRACE = GIB
_NO_BEARING_ON_SPEED = ("--account", "--qos", "--reservation", "--mail", "--comment", "--nice")


def uses_slurm(request: Request, source: Source) -> bool:
    really_runs = source in (Source.MEASURED, Source.PROFILED)
    return really_runs and request.cluster.type == "slurm" and request.machine.has_slurm


def engine_identity(request: Request, source: Source) -> dict[str, Any]:
    """With the surroundings that can change its speed."""
    engine = identity_of(request)
    cluster = request.cluster
    surroundings: dict[str, Any] = {"environment": cluster.environment if source is not Source.TRACED else {}}
    if uses_slurm(request, source):
        options = (*cluster.sbatch_options, *cluster.srun_options)
        surroundings |= {
            "slurm": ["slurm", *(option for option in options if not option.startswith(_NO_BEARING_ON_SPEED))],
            "setup": list(cluster.setup),
            "container": cluster.container,
        }
    return engine | {name: value for name, value in surroundings.items() if value}


def submits_jobs(request: Request, source: Source) -> bool:
    return uses_slurm(request, source) and not request.cluster.in_allocation


def open_store(request: Request, identity: dict[str, Any], *, to_report: bool) -> Store:
    """An upgrade must not cost a user their reports. An edited script is another trainer, and does."""
    store = Store(request.folder, identity, any_versions=to_report and not request.external)
    if store.identity != identity:
        versions = ", ".join(f"{name} {version}" for name, version in store.identity["engine"]["versions"].items())
        say(f"These trials ran with other versions than today's: {versions}.")
    if store.was_torn:
        say(f"{request.folder / STORE_FILE} ends in half a record, which is set aside. Every whole trial is kept.")
    return store


@dataclass(frozen=True, kw_only=True)
class Trials:
    """Those of one search, for training or for inference."""

    request: Request
    source: Source
    folder: ResultsFolder
    fingerprint: str
    plan: Expectations
    method: Method
    store: Store
    engine_on: Callable[[Launcher, Cluster], Engine]
    logs_name: Callable[[Layout], str]
    progress: LiveProgress

    def run(self, trials: list[Trial], local: Launcher) -> None:
        """Adds to the stored ones."""
        request, source, folder = self.request, self.source, self.folder
        under_way = _jobs_to_rejoin(request, source, folder, self.fingerprint)
        rejoining = dict(under_way)
        if uses_slurm(request, source) and self.method.orders(trials, request.search_limits.max_trials):
            self._show_worst_cost(trials)

        def run_trial(engine: Engine, order: Order) -> Outcome:
            logs = folder.logs / self.logs_name(order.layout)
            folder.claim([logs], self.fingerprint)
            if earlier_runs := sum(trial.layout == order.layout for trial in trials):
                logs /= f"run{earlier_runs + 1}"
            estimate = None if source is Source.PROFILED else self.plan.estimate(order.layout)
            return engine.run(order, estimate, rejoining.pop(order, logs))

        with self._open_engine(local) as engine, self.progress:
            stop = Search(
                method=self.method,
                limits=request.search_limits,
                store=self.store,
                run_trial=partial(run_trial, engine),
                progress=self.progress,
                at_once=self._at_once(),
                imagine=partial(as_predicted, self.plan) if source is Source.MEASURED else None,
            ).run(trials, list(under_way))
        on_gpus = request.job.hardware.device.kind == "cuda" and source is not Source.TRACED
        cost = f" and {device_hours(trials):.3g} GPU-hours" if on_gpus else ""
        say(f"Stopped after {counted(len(trials), 'trial')}{cost}: {stop}.")

    def _show_worst_cost(self, trials: Sequence[Trial]) -> None:
        limits, valid = self.request.search_limits, [row for row in self.plan.candidates if row.estimate]
        if (count := limits.max_trials - len(trials)) <= 0:
            return
        gpus, slowest = 1, None
        if self.source is Source.MEASURED:
            gpus = max(row.layout.world_size for row in valid)
            recomputing = (replace(row.layout, act_ckpt_layers=max(row.layout.stage_layers)) for row in valid)
            slowest = max(map(self.plan.estimate, recomputing), key=attrgetter("step_time"))
        hours = time_limit(slowest, self.request.trial_settings) / 3600
        most, how = count * gpus * hours, "That is far more than is usual: max_gpu_hours sets a lower cap."
        if limits.max_gpu_hours is not None:  # which is checked only before a trial starts
            most = min(most, max(limits.max_gpu_hours - device_hours(trials), 0) + self._at_once() * gpus * hours)
            how = f"None starts once {limits.max_gpu_hours:g} GPU-hours are spent."
        each = f"each on {counted(gpus, 'GPU')} for up to {hours * 60:.3g} minutes"
        say(f"At most {figure(most)} GPU-hours, retries aside: {counted(count, 'trial')}, {each}. {how}")

    @contextmanager
    def _open_engine(self, local: Launcher) -> Iterator[Engine]:
        cluster, launcher = self.request.cluster, local
        with JobLauncher(cluster, say) as jobs:
            if uses_slurm(self.request, self.source):
                launcher = StepLauncher(cluster, local) if cluster.in_allocation else jobs
            else:
                cluster = replace(cluster, container=None)
            yield self.engine_on(launcher, cluster)

    def _at_once(self) -> int:
        machine = self.request.machine
        if self.source is Source.TRACED:
            return max(1, min(machine.cores, machine.host_memory_bytes // 2 // _BYTES_PER_TRACE, _MOST_TRACES_AT_ONCE))
        return self.request.cluster.max_jobs if submits_jobs(self.request, self.source) else 1


def _jobs_to_rejoin(request: Request, source: Source, folder: ResultsFolder, fingerprint: str) -> dict[Order, Path]:
    """Those that a killed controller of this search left, with their folders. Another search's are cancelled."""
    ours, cancelled = {}, 0
    for logs in left_over(folder.logs) if request.machine.has_slurm else ():
        order = _order_in(logs)
        if (
            order
            and submits_jobs(request, source)
            and folder.owner_of(folder.logs / logs.relative_to(folder.logs).parts[0]) == fingerprint
        ):
            ours[order] = logs
        else:
            cancelled += cancel_left_over(logs)
    if cancelled:
        say(f"Cancelled {counted(cancelled, 'job')} that a different search left in this folder.")
    return ours


def _order_in(logs: Path) -> Order | None:
    try:
        return read_message(logs / ORDER_FILE, Order)
    except (OSError, ValidationError):
        return None
