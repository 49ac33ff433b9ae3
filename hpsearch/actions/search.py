"""The one search, for any workload: action=search; action=report, which runs no new trial; and action=plan."""

from dataclasses import replace
from functools import partial
from typing import Any

from hpsearch.actions.budget import what_trials_cost, what_trials_would_cost
from hpsearch.actions.calibrate import with_own_rates
from hpsearch.actions.results import Results
from hpsearch.actions.trials import Trials, show_evidence, show_what_trials_run
from hpsearch.backends.launch import Launcher
from hpsearch.backends.local import LocalLauncher
from hpsearch.config.model import was_stored_as
from hpsearch.config.request import Request
from hpsearch.core.errors import HpsearchError, InputError
from hpsearch.core.identity import fingerprint
from hpsearch.core.layout import Layout
from hpsearch.core.trial import Source
from hpsearch.report import search as report
from hpsearch.report.conclusion import Conclusion
from hpsearch.report.progress import LiveProgress
from hpsearch.report.terminal import WARNING, say
from hpsearch.report.trackers import Trackers
from hpsearch.report.view import View
from hpsearch.search.identity import Upgrade, trial_identity
from hpsearch.search.loop import stored_trials
from hpsearch.search.ranking import rank
from hpsearch.search.store import STORE_FILE, Store
from hpsearch.trainers.attempts import time_limit
from hpsearch.trainers.builtin import whole


class Search:
    """The constructor checks the input as far as it can, and writes nothing."""

    def __init__(self, request: Request, action: str) -> None:
        self._action, self._source, self._why = action, Source.PREDICTED, ""
        if action != "plan":
            self._source, self._why = request.workload.evidence(request.testbed, new_trials=action == "search")
        self._request, self._folder = request, request.workload.folder(request.folder)
        if action == "report" and self._source is Source.PREDICTED and whole.is_limited(request.workload.space):
            self._source = next(filter(self._has_trials, (Source.MEASURED, Source.TRACED)), self._source)
        self._request = replace(request, workload=request.workload.given(self._source))
        self._needs_trials = self._source is not Source.PREDICTED
        self._warnings: list[str] = []

    @property
    def runs_trials(self) -> bool:
        return self._action == "search" and self._needs_trials

    @property
    def submits_jobs(self) -> bool:
        return self.runs_trials and self._request.testbed.backend_for(self._source).submits_jobs

    def nothing_to_report(self) -> str | None:
        root, trials = self._folder.root, f"{self._view.qualifier}trials"
        if self._action != "report" or not self._needs_trials:
            return None
        if not (root / STORE_FILE).exists():
            return f"action=report found no {self._view.qualifier or 'stored '}trials in {root}. Run the search first."
        with self._folder.locked():
            store = self._open_store(self._identity(), tells=False)
            differing = "".join(
                f" The nearest stored search differs in {keys}." for keys in [store.nearest_differs_in()] if keys
            )
            lack = f"action=report found no {trials} of this job in {root}.{differing} Repeat its keys."
            return None if store.trials() else lack

    def run(self) -> Conclusion:
        """Warnings about the input are shown once: before any trial that takes time, or else in the conclusion."""
        if lack := self.nothing_to_report():
            raise InputError(lack)
        if self.runs_trials:
            self._request.testbed.backend_for(self._source).check(self._request.job.hardware)
        notes = self._request.deployment.notes
        report.show_job(self._view, notes)
        self._warn(report.warnings_in(notes))
        try:
            with self._folder.locked(), LocalLauncher() as local:
                conclusion = self._plan_only() if self._action == "plan" else self._search(local)
        except HpsearchError:
            report.show_warnings([] if self._warns_early else self._warnings)
            raise
        return conclusion.after_showing(self._warnings if self._warns_early else [])

    @property
    def _warns_early(self) -> bool:
        return self.runs_trials and self._source is not Source.TRACED

    def _warn(self, warnings: list[str]) -> None:
        self._warnings += warnings
        report.show_warnings(warnings if self._warns_early else [])

    def _write_plan(self) -> None:
        self._results.write_plan()
        advice = self._request.workload.advice(self._request.deployment, only_plans=self._action == "plan")
        self._warn([WARNING + sentence for sentence in advice])

    @property
    def _view(self) -> View:
        return self._request.workload.view(self._request.deployment)

    @property
    def _results(self) -> Results:
        return Results(self._request, self._folder, self._warnings)

    @property
    def _rows_kept(self) -> int | None:
        """How many rows a ranking keeps if it is not measured."""
        return None if self._request.workload.lists_every_prediction else self._request.limits.top_n

    def _plan_only(self) -> Conclusion:
        self._calibrate(None)
        self._write_plan()
        if (ranking := self._request.workload.as_planned(self._rows_kept)).ranked:
            say(what_trials_would_cost(ranking.ranked[0], self._request, "these layouts"))
        return self._results.conclude_plan(ranking)

    def _search(self, local: Launcher) -> Conclusion:
        identity, source, folder = self._identity(), self._source, self._folder
        store = self._open_store(identity) if self._needs_trials else None
        identity |= {key: store.identity[key] for key in ("model", "engine")} if store else {}
        self._calibrate(local if self.runs_trials else None)
        workload, testbed, limits = self._request.workload, self._request.testbed, self._request.limits
        method, trials = workload.method(source, testbed, limits.strategy, limits.top_n), []
        if store and self.runs_trials:
            seconds = time_limit(None, testbed.settings)
            trials = stored_trials(store, method, retry_failed=testbed.settings.retry_failed, time_limit=seconds)
        elif store:
            trials = stored_trials(store, method)
        self._write_plan()
        self._results.claim(identity)
        has_layouts, view = any(row.estimate for row in workload.plan.candidates), self._view
        if self._action == "search" and has_layouts:
            show_evidence(source, self._why, len(trials))
            if (own := self._request.deployment.own_job) and self.runs_trials:
                show_what_trials_run(own, testbed)
        with Trackers(self._request.trackers, folder.root, self._about(), self._trial_name) as trackers:
            if store and self.runs_trials and has_layouts:
                Trials(
                    testbed=testbed,
                    source=source,
                    limits=limits,
                    folder=folder,
                    fingerprint=fingerprint(identity),
                    plan=workload.plan,
                    method=method,
                    store=store,
                    price=self._request.deployment.price,
                    logs_name=self._logs_name,
                    progress=LiveProgress(self._trial_name, partial(report.trial_summary, view), trackers.add_trial),
                ).run(trials, local)
            trials = method.usable(trials)  # a job that was rejoined may lie outside today's space
            ranking = rank(workload.plan, source, results := method.results(trials), self._rows_kept)
            next_up = next((self._trial_name(order.layout) for order in method.orders(trials, limits.max_trials)), None)
            if price := self._request.deployment.price:
                say(what_trials_cost(trials, workload.job.hardware.device, price))
            if ranking.ranked and (untried := method.untried(results)) is not None:
                say(report.untried_sentence(untried))
            return self._results.write(ranking, trials, next_up, identity, trackers.add_ranking)

    def _calibrate(self, launcher: Launcher | None) -> None:
        request = self._request
        self._request = request.with_job(with_own_rates(request.job, request.calibration, launcher))

    def _identity(self, source: Source | None = None) -> dict[str, Any]:
        workload, source = self._request.workload, source or self._source
        return workload.identity(source, self._request.testbed.identity(workload.job, source))

    def _has_trials(self, source: Source) -> bool:
        if not (self._folder.root / STORE_FILE).exists():
            return False
        with self._folder.locked():
            return bool(self._open_store(self._identity(source), tells=False).trials())

    def _open_store(self, identity: dict[str, Any], tells: bool = True) -> Store:
        """action=report also accepts trials from before an upgrade, so that no user loses their reports."""
        root, trainer, identity = self._folder.root, self._request.testbed.trainer, trial_identity(identity)
        upgrade = Upgrade(trainer.changed_by_upgrades, partial(was_stored_as, self._request.job.model))
        store = Store(root, identity, upgrade=upgrade if self._action == "report" else None)
        if tells and store.identity["engine"] != identity["engine"] and trainer.runs_our_code:
            versions = ", ".join(f"{name} {version}" for name, version in store.identity["engine"]["versions"].items())
            say(f"These trials ran with other versions than today's: {versions}.")
        elif tells and store.identity != identity:
            say(f"These trials ran before an upgrade of hpsearch or {trainer.key}, so a search would run them again.")
        if store.was_torn:
            say(f"{root / STORE_FILE} ends in half a record, which is set aside. Every whole trial is kept.")
        return store

    def _about(self) -> dict[str, str]:
        job = self._request.job
        about = {
            "name": self._view.config_name("search"),
            "source": self._source,
            "engine": self._request.testbed.trainer.key,
        }
        return about | {"global_batch_size": str(job.global_batch_size), "hardware": str(job.hardware)}

    def _trial_name(self, layout: Layout) -> str:
        return report.slice_name(layout) if self._source is Source.PROFILED else self._view.name_of(layout)

    def _logs_name(self, layout: Layout) -> str:
        name = self._trial_name(layout)
        return name if self._source is Source.PROFILED else self._view.config_name(name)
