"""action=search, and action=report, which is a search that runs no new trial."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hpsearch.actions.calibrate import with_own_rates
from hpsearch.actions.export import write_launch_files
from hpsearch.actions.plan import write_plan
from hpsearch.actions.trials import engine_identity, jobs_to_rejoin, open_engine, uses_slurm
from hpsearch.core.errors import InputError, NoWinnerError
from hpsearch.core.request import Request
from hpsearch.core.result import Ranking
from hpsearch.core.trial import Order, Outcome, Source, Trial
from hpsearch.core.units import GIB, counted
from hpsearch.engines.attempts import Engine
from hpsearch.launchers.local import LocalLauncher
from hpsearch.plan.advice import why_nothing_fits
from hpsearch.plan.planner import Plan
from hpsearch.report.configs import write_optimal_config
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.progress import LiveProgress, slice_name
from hpsearch.report.tables import write_failures, write_summary
from hpsearch.report.terminal import say, show_evidence, show_files, show_job, show_ranking
from hpsearch.report.trackers import Trackers
from hpsearch.search.evidence import choose_evidence
from hpsearch.search.identity import fingerprint, search_identity, trial_identity
from hpsearch.search.loop import Search, as_predicted, device_hours, stored_trials
from hpsearch.search.memory import TOO_LARGE
from hpsearch.search.methods import Method, method_for
from hpsearch.search.ranking import rank
from hpsearch.search.store import STORE_FILE, Store

_MOST_TRACES_AT_ONCE = 4
_BYTES_PER_TRACE = GIB


def run(request: Request, *, new_trials: bool = True) -> None:
    source, why = choose_evidence(request)
    identity = search_identity(request.job, source, engine_identity(request, source))
    folder, needs_trials = ResultsFolder(request), source is not Source.PREDICTED
    if needs_trials and not new_trials and not (folder.root / STORE_FILE).exists():
        raise InputError(f"action=report found no stored trials in {folder.root}. Run the search first.")
    show_job(request)
    with folder.locked(), LocalLauncher() as local, Trackers(request, source) as trackers:
        store = Store(folder.root, trial_identity(identity))
        if needs_trials and not new_trials and not store.trials():
            raise InputError(f"action=report found no trials of this job in {folder.root}. Repeat its arguments.")
        request = with_own_rates(request, local if new_trials and needs_trials else None)
        plan = Plan(request.job, request.trainer, request.space)
        method = method_for(plan, source, request.strategy, request.search_limits.top_n)
        session = _Session(request, plan, source, folder, identity, trackers)
        trials = stored_trials(store, method, retry_failed=request.retry_failed and new_trials)
        session.claim_outputs()
        if new_trials and plan.bases:
            show_evidence(request, source, why, len(trials))
        if new_trials and plan.bases and needs_trials:
            under_way = jobs_to_rejoin(request, source, folder, fingerprint(identity))
            with open_engine(request, source, folder, local) as engine:
                session.search(method, store, engine, trials, under_way)
        trials = method.usable(trials)  # a job that was rejoined may lie outside today's space
        ranking = rank(plan, source, method.results(trials), request.search_limits.top_n)
        session.conclude(ranking, untried=method.orders(trials, request.search_limits.max_trials))


@dataclass(frozen=True)
class _Session:
    request: Request
    plan: Plan
    source: Source
    folder: ResultsFolder
    identity: dict[str, Any]
    trackers: Trackers

    def claim_outputs(self) -> None:
        folder = self.folder
        write_plan(self.request, self.plan, folder)
        outputs = [folder.summary, folder.failures, folder.optimal_config, folder.launch]
        if earlier := folder.claim(outputs, fingerprint(self.identity)):
            say(f"Moved the results of a different search to {earlier}.")

    def search(
        self, method: Method, store: Store, engine: Engine, trials: list[Trial], under_way: Mapping[Order, Path]
    ) -> None:
        request, slicing, rejoining = self.request, self.source is Source.PROFILED, dict(under_way)

        def run_trial(order: Order) -> Outcome:
            layout = order.layout
            logs = self.folder.logs / (slice_name(layout) if slicing else request.config_name(layout.name))
            self.folder.claim([logs], fingerprint(self.identity))
            if earlier_runs := sum(trial.layout == layout for trial in trials):
                logs /= f"run{earlier_runs + 1}"
            return engine.run(order, None if slicing else self.plan.estimate(layout), rejoining.pop(order, logs))

        with LiveProgress(self.source, self.trackers.add_trial) as progress:
            stop = Search(
                method=method,
                limits=request.search_limits,
                store=store,
                run_trial=run_trial,
                progress=progress,
                at_once=self._at_once(),
                imagine=partial(as_predicted, self.plan) if self.source is Source.MEASURED else None,
            ).run(trials, list(under_way))
        on_gpus = request.job.hardware.device.kind == "cuda" and self.source is not Source.TRACED
        cost = f" and {device_hours(trials):.3g} GPU-hours" if on_gpus else ""
        say(f"Stopped after {counted(len(trials), 'trial')}{cost}: {stop}.")

    def _at_once(self) -> int:
        machine, cluster = self.request.machine, self.request.cluster
        if self.source is Source.TRACED:
            return max(1, min(machine.cores, machine.host_memory_bytes // 2 // _BYTES_PER_TRACE, _MOST_TRACES_AT_ONCE))
        return cluster.max_jobs if uses_slurm(self.request, self.source) and not cluster.in_allocation else 1

    def conclude(self, ranking: Ranking, untried: list[Order]) -> None:
        request, folder = self.request, self.folder
        write_failures(folder.failures, request, ranking.failed)
        if not ranking.ranked:
            if earlier := folder.set_aside([folder.summary, folder.optimal_config, folder.launch]):
                say(f"Moved the earlier winner to {earlier}.")
            raise NoWinnerError(_why_no_winner(self.plan, ranking, folder, bool(untried)))
        write_summary(folder.summary, request, ranking.ranked)
        self.trackers.add_ranking(folder.summary)
        engine = self.identity["engine"]
        write_optimal_config(
            folder.optimal_config, request, ranking.ranked[0], engine, fingerprint(self.identity), not untried
        )
        show_ranking(request, ranking)
        write_launch_files(request, ranking, folder)
        if untried:
            next_up = slice_name(untried[0].layout) if self.source is Source.PROFILED else untried[0].layout.name
            say(
                f"This ranking is unfinished, and row 1 may change: {next_up} is next. Raise the limit to go on.",
                "bold",
            )
        failures = [folder.failures] if ranking.failed else []
        show_files([folder.summary, folder.optimal_config, folder.launch, *failures, folder.candidates])


def _why_no_winner(plan: Plan, ranking: Ranking, folder: ResultsFolder, cut_short: bool) -> str:
    if not ranking.failed:
        return f"{why_nothing_fits(plan)} Every layout's reason is in {folder.candidates}."
    status, count = Counter(result.status for result in ranking.failed).most_common(1)[0]
    example = next(result for result in ranking.failed if result.status is status)
    fix = (
        "Add GPUs, shorten seq_length or lower memory_headroom."
        if status in TOO_LARGE
        else "Once the cause is fixed, add trials.retry_failed=true."
    )
    if cut_short:
        fix = "A limit ended the search with layouts untried: raise limit_search_runs or max_gpu_hours."
    return (
        f"Every trial failed; {count} of {len(ranking.failed)} with {status}, such as {example.layout.name}: "
        f"{example.message.rstrip('. ')}. {fix} See {folder.failures} and the logs in {folder.logs}."
    )
