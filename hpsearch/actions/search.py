"""action=search, and action=report, which is a search that runs no new trial."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from hpsearch.actions.calibrate import with_own_rates
from hpsearch.actions.engines import engine_for
from hpsearch.actions.export import write_launch_files
from hpsearch.actions.plan import write_plan
from hpsearch.actions.trials import Trials, engine_identity, open_store, why_every_trial_failed
from hpsearch.core.errors import InputError, NoWinnerError
from hpsearch.core.request import Request
from hpsearch.core.result import Ranking
from hpsearch.core.trial import Order, Source, Trial
from hpsearch.launchers.local import LocalLauncher
from hpsearch.plan.advice import why_nothing_fits
from hpsearch.plan.planner import Plan
from hpsearch.report.configs import write_optimal_config
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.page import write_page
from hpsearch.report.page.training import write_training_part
from hpsearch.report.progress import LiveProgress
from hpsearch.report.tables import write_failures, write_summary
from hpsearch.report.terminal import say, show_files
from hpsearch.report.trackers import Trackers
from hpsearch.report.training import news, show_evidence, show_job, show_ranking, slice_name, winner_sentence
from hpsearch.search.evidence import choose_evidence
from hpsearch.search.identity import fingerprint, search_identity, trial_identity
from hpsearch.search.loop import stored_trials
from hpsearch.search.methods import Method, method_for
from hpsearch.search.ranking import rank
from hpsearch.search.store import STORE_FILE, Store


def run(request: Request, *, new_trials: bool = True) -> str:
    """Returns the winner, in a sentence."""
    source, why = choose_evidence(request)
    identity = search_identity(request.job, source, engine_identity(request, source))
    folder, needs_trials = ResultsFolder(request), source is not Source.PREDICTED
    if needs_trials and not new_trials and not (folder.root / STORE_FILE).exists():
        raise InputError(f"action=report found no stored trials in {folder.root}. Run the search first.")
    show_job(request)
    with folder.locked(), LocalLauncher() as local, Trackers(request, source) as trackers:
        store = open_store(request, trial_identity(identity), to_report=not new_trials)
        identity |= {"engine": store.identity["engine"]}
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
            session.trials(method, store).run(trials, local)
        trials = method.usable(trials)  # a job that was rejoined may lie outside today's space
        ranking = rank(plan, source, method.results(trials), request.search_limits.top_n)
        session.conclude(ranking, trials, untried=method.orders(trials, request.search_limits.max_trials))
        return winner_sentence(request, ranking)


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
        outputs = [folder.summary, folder.page_part, folder.failures, folder.optimal_config, folder.launch]
        if earlier := folder.claim(outputs, fingerprint(self.identity)):
            folder.set_aside([folder.page])
            say(f"Moved the results of a different search to {earlier}.")

    def trials(self, method: Method, store: Store) -> Trials:
        request, source, slicing = self.request, self.source, self.source is Source.PROFILED
        name = slice_name if slicing else attrgetter("name")
        return Trials(
            request=request,
            source=source,
            folder=self.folder,
            fingerprint=fingerprint(self.identity),
            plan=self.plan,
            method=method,
            store=store,
            engine_on=lambda launcher, cluster: engine_for(request, source, launcher, cluster, self.folder.compiled),
            logs_name=slice_name if slicing else lambda layout: request.config_name(layout.name),
            progress=LiveProgress(name, news, self.trackers.add_trial),
        )

    def conclude(self, ranking: Ranking, trials: list[Trial], untried: list[Order]) -> None:
        request, folder = self.request, self.folder
        write_failures(folder.failures, request, ranking.failed)
        if not ranking.ranked:
            if earlier := folder.set_aside([folder.summary, folder.page_part, folder.optimal_config, folder.launch]):
                folder.set_aside([folder.page])
                say(f"Moved the earlier winner to {earlier}.")
            write_page(request)
            raise NoWinnerError(_why_no_winner(self.plan, ranking, folder, bool(untried)))
        write_summary(folder.summary, request, ranking.ranked)
        self.trackers.add_ranking(folder.summary)
        engine = self.identity["engine"]
        write_optimal_config(
            folder.optimal_config, request, ranking.ranked[0], engine, fingerprint(self.identity), not untried
        )
        show_ranking(request, ranking)
        launch = write_launch_files(request, ranking, folder)
        write_training_part(folder, request, ranking, self.plan.candidates, trials, launch, is_finished=not untried)
        write_page(request)
        if untried:
            next_up = slice_name(untried[0].layout) if self.source is Source.PROFILED else untried[0].layout.name
            say(
                f"This ranking is unfinished, and row 1 may change: {next_up} is next. Raise the limit to go on.",
                "bold",
            )
        failures = [folder.failures] if ranking.failed else []
        show_files([folder.summary, folder.optimal_config, folder.launch, folder.page, *failures, folder.candidates])


def _why_no_winner(plan: Plan, ranking: Ranking, folder: ResultsFolder, cut_short: bool) -> str:
    if not ranking.failed:
        return f"{why_nothing_fits(plan)} Every layout's reason is in {folder.candidates}."
    fix = "Add GPUs, shorten seq_length or lower memory_headroom."
    return why_every_trial_failed(ranking.failed, attrgetter("name"), folder, fix, cut_short)
