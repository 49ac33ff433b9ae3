"""action=search, and action=report, which is a search that runs no new trial."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from hpsearch.actions.calibrate import with_own_rates
from hpsearch.actions.plan import write_plan
from hpsearch.core.errors import InputError, NoWinnerError
from hpsearch.core.hardware import Machine
from hpsearch.core.layout import Layout
from hpsearch.core.request import Request
from hpsearch.core.result import Ranking, Result
from hpsearch.core.trial import Outcome, Source
from hpsearch.core.units import GIB, counted
from hpsearch.engines import pytorch
from hpsearch.launchers.launch import Launcher
from hpsearch.launchers.local import LocalLauncher
from hpsearch.plan.advice import why_nothing_fits
from hpsearch.plan.planner import Plan
from hpsearch.report.configs import write_optimal_config
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.tables import write_failures, write_summary
from hpsearch.report.terminal import LiveProgress, say, show_files, show_job, show_ranking
from hpsearch.search.evidence import choose_source
from hpsearch.search.identity import fingerprint, search_identity
from hpsearch.search.loop import Search, stored_results
from hpsearch.search.memory import TOO_LARGE
from hpsearch.search.ranking import rank
from hpsearch.search.store import STORE_FILE, Store
from hpsearch.search.strategies import STRATEGIES, confirming

_MOST_TRACES_AT_ONCE = 4
_BYTES_PER_TRACE = GIB


def run(request: Request, *, new_trials: bool = True) -> None:
    source, why = choose_source(request.mode, request.job.hardware, request.machine)
    identity = search_identity(request.job, source, pytorch.NAME, pytorch.versions())
    folder = ResultsFolder(request)
    if not new_trials and not (folder.root / STORE_FILE).exists():
        raise InputError(f"action=report found no stored trials in {folder.root}. Run the search first.")
    show_job(request)
    with folder.locked(), LocalLauncher() as launcher:
        store = Store(folder.root, identity)
        if not new_trials and not store.trials():
            raise InputError(f"action=report found no trials of this job in {folder.root}. Repeat its arguments.")
        request = with_own_rates(request, launcher if new_trials else None)
        plan = Plan(request.job, request.trainer, request.space)
        session = _Session(request, plan, source, folder, identity)
        results = stored_results(plan, source, store, retry_failed=request.retry_failed and new_trials)
        session.claim_outputs()
        if new_trials and plan.bases:
            _announce(source, why, len(results))
            session.search(store, launcher, results)
        session.conclude(rank(plan, source, results, request.search_limits.top_n))


@dataclass(frozen=True)
class _Session:
    request: Request
    plan: Plan
    source: Source
    folder: ResultsFolder
    identity: dict[str, Any]

    def claim_outputs(self) -> None:
        folder = self.folder
        write_plan(self.request, self.plan, folder)
        if earlier := folder.claim(
            [folder.summary, folder.failures, folder.optimal_config], fingerprint(self.identity)
        ):
            say(f"Moved the results of a different search to {earlier}.")

    def search(self, store: Store, launcher: Launcher, results: list[Result]) -> None:
        request, measuring = self.request, self.source is Source.MEASURED
        engine = pytorch.TorchEngine(request.job, self.source, request.trial_limits, launcher)

        def run_trial(layout: Layout) -> Outcome:
            logs = self.folder.logs / request.config_name(layout.name)
            self.folder.claim([logs], fingerprint(self.identity))
            return engine.run(layout, self.plan.estimate(layout), logs)

        with LiveProgress() as progress:
            stop = Search(
                plan=self.plan,
                source=self.source,
                strategy=STRATEGIES[request.strategy] if measuring else confirming(request.search_limits.top_n),
                limits=request.search_limits,
                store=store,
                run_trial=run_trial,
                progress=progress,
                at_once=1 if measuring else _traces_at_once(request.machine),
            ).run(results)
        say(f"Stopped after {counted(len(results), 'trial')}: {stop}.")

    def conclude(self, ranking: Ranking) -> None:
        request, folder = self.request, self.folder
        write_failures(folder.failures, request, ranking.failed)
        if not ranking.ranked:
            if earlier := folder.set_aside([folder.summary, folder.optimal_config]):
                say(f"Moved the earlier winner to {earlier}.")
            raise NoWinnerError(_why_no_winner(self.plan, ranking, folder))
        write_summary(folder.summary, request, ranking.ranked)
        engine = {"name": self.identity["engine"], "versions": self.identity["versions"]}
        write_optimal_config(folder.optimal_config, request, ranking.ranked[0], engine, fingerprint(self.identity))
        show_ranking(request, ranking)
        failures = [folder.failures] if ranking.failed else []
        show_files([folder.summary, folder.optimal_config, *failures, folder.candidates])


def _announce(source: Source, why: str, stored: int) -> None:
    if source is Source.MEASURED:
        say(f"Evidence: measured, since {why}.")
    else:
        say(f"Evidence: traced, since {why}. Memory is observed on fake tensors, and time is only predicted.")
        say("Only a job that fits one machine can be measured: run it there with hardware=local.")
    if stored:
        say(f"Resuming after {counted(stored, 'stored trial')}.")


def _traces_at_once(machine: Machine) -> int:
    return max(1, min(machine.cores, machine.host_memory_bytes // 2 // _BYTES_PER_TRACE, _MOST_TRACES_AT_ONCE))


def _why_no_winner(plan: Plan, ranking: Ranking, folder: ResultsFolder) -> str:
    if not ranking.failed:
        return f"{why_nothing_fits(plan)} Every layout's reason is in {folder.candidates}."
    status, count = Counter(result.status for result in ranking.failed).most_common(1)[0]
    example = next(result for result in ranking.failed if result.status is status)
    fix = (
        "Add GPUs, shorten seq_length or lower memory_headroom."
        if status in TOO_LARGE
        else "Once the cause is fixed, add trials.retry_failed=true."
    )
    return (
        f"Every trial failed; {count} of {len(ranking.failed)} with {status}, such as {example.layout.name}: "
        f"{example.message.rstrip('. ')}. {fix} See {folder.failures} and the logs in {folder.logs}."
    )
