"""action=search, and action=report, which is a search that runs no new trial."""

import threading
from collections import Counter

from hpsearch.actions.plan import write_plan
from hpsearch.core.errors import InputError, NoWinnerError
from hpsearch.core.layout import Layout
from hpsearch.core.request import Request
from hpsearch.core.result import Ranking, Result
from hpsearch.core.trial import Outcome, Source
from hpsearch.core.units import GIB, counted
from hpsearch.engines import pytorch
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
    plan, folder, owner = (
        Plan(request.job, request.trainer, request.space),
        ResultsFolder(request),
        fingerprint(identity),
    )
    if not new_trials and not (folder.root / STORE_FILE).exists():
        raise InputError(f"action=report found no stored trials in {folder.root}. Run the search first.")
    show_job(request)
    with folder.locked():
        store = Store(folder.root, identity)
        results = stored_results(plan, source, store, retry_failed=request.retry_failed and new_trials)
        if not new_trials and not results:
            raise InputError(
                f"action=report found no trials of this job in {folder.root}. Repeat the search's arguments."
            )
        write_plan(request, plan, folder)
        if earlier := folder.claim([folder.summary, folder.failures, folder.optimal_config], owner):
            say(f"Moved the results of a different search to {earlier}.")
        if new_trials and plan.bases:
            _announce(source, why, len(results))
            stop = _search(request, plan, source, store, folder, owner, results)
            say(f"Stopped after {counted(len(results), 'trial')}: {stop}.")

        ranking = rank(plan, source, results, request.search_limits.top_n)
        write_failures(folder.failures, request, ranking.failed)
        if not ranking.ranked:
            if earlier := folder.set_aside([folder.summary, folder.optimal_config]):
                say(f"Moved the earlier winner to {earlier}.")
            raise NoWinnerError(_why_no_winner(plan, ranking, folder))
        write_summary(folder.summary, request, ranking.ranked)
        engine = {"name": pytorch.NAME, "versions": identity["versions"]}
        write_optimal_config(folder.optimal_config, request, ranking.ranked[0], engine, owner)
    show_ranking(request, ranking)
    show_files(
        [folder.summary, folder.optimal_config, *([folder.failures] if ranking.failed else []), folder.candidates]
    )


def _announce(source: Source, why: str, stored: int) -> None:
    if source is Source.MEASURED:
        say(f"Evidence: measured, since {why}.")
    else:
        say(f"Evidence: traced, since {why}. Memory is observed on fake tensors, and time is only predicted.")
        say("To measure, run this on the target node, or add hardware=local to search for this machine itself.")
    if stored:
        say(f"Resuming after {counted(stored, 'stored trial')}.")


def _search(
    request: Request, plan: Plan, source: Source, store: Store, folder: ResultsFolder, owner: str, results: list[Result]
) -> str:
    machine, claiming = request.machine, threading.Lock()
    traces = max(1, min(machine.cores, machine.host_memory_bytes // 2 // _BYTES_PER_TRACE, _MOST_TRACES_AT_ONCE))
    with LocalLauncher() as launcher, LiveProgress() as progress:
        engine = pytorch.TorchEngine(request.job, source, request.trial_limits, launcher)

        def run_trial(layout: Layout) -> Outcome:
            logs = folder.logs / request.config_name(layout.name)
            with claiming:
                folder.claim([logs], owner)
            return engine.run(layout, plan.estimate(layout), logs)

        measuring = source is Source.MEASURED
        return Search(
            plan=plan,
            source=source,
            strategy=STRATEGIES[request.strategy] if measuring else confirming(request.search_limits.top_n),
            limits=request.search_limits,
            store=store,
            run_trial=run_trial,
            progress=progress,
            at_once=1 if measuring else traces,
        ).run(results)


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
