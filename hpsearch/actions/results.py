"""Writes and shows what a search found: its plan, its ranking, its launch files and its part of the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpsearch.actions.conclusion import NO_LAUNCH_FILE, after_a_plan, after_a_search, conclude
from hpsearch.actions.page import rewrite_page, write_search_page
from hpsearch.config.request import Request
from hpsearch.core.errors import NoWinnerError
from hpsearch.core.identity import fingerprint
from hpsearch.core.result import Ranking
from hpsearch.core.trial import Trial
from hpsearch.report import search as report
from hpsearch.report.conclusion import Conclusion
from hpsearch.report.csvfile import write_table
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.tables import candidates_table, failures_table, summary_table
from hpsearch.report.terminal import muted, say, show_files, working
from hpsearch.report.view import View
from hpsearch.workloads.base import Verdict


@dataclass(frozen=True)
class Results:
    request: Request
    folder: ResultsFolder
    warnings: Sequence[str]  # about the input and the plan

    @property
    def view(self) -> View:
        deployment = self.request.deployment
        return replace(self.request.workload.view(deployment), price=deployment.price)

    def write_plan(self) -> None:
        workload, folder = self.request.workload, self.folder
        with working("Planning the layouts"):
            candidates = workload.plan.candidates
        if earlier := folder.claim(folder.of_plan, fingerprint(workload.plan_identity)):
            say(f"Moved the plan of a different job or trainer to {earlier}.")
        workload.write_plan_files(folder)
        write_table(folder.candidates, candidates_table(self.view, candidates))
        report.show_tally(self.view, candidates, workload.plan.is_pruned)

    def conclude_plan(self, ranking: Ranking) -> Conclusion:
        view = self.view
        if not ranking.ranked:
            raise self._no_winner(ranking, cut_short=False)
        self._show(ranking, "plan")
        show_files(self.folder.of_plan)
        warnings = [*self.warnings, *view.doubts(ranking)]
        return conclude(view, ranking, warnings, NO_LAUNCH_FILE, after_a_plan(self.request))

    def claim(self, identity: dict[str, Any]) -> None:
        folder = self.folder
        self._tell_of_move(
            folder.claim([*folder.of_winner, folder.failures], fingerprint(identity)), "a different search"
        )

    def write(
        self,
        ranking: Ranking,
        trials: Sequence[Trial],
        next_up: str | None,
        identity: dict[str, Any],
        on_summary: Callable[[Path], None],
    ) -> Conclusion:
        """`next_up` names the trial that a limit kept from running."""
        workload, deployment, folder, view = self.request.workload, self.request.deployment, self.folder, self.view
        write_table(folder.failures, failures_table(view, ranking.failed))
        if not ranking.ranked:
            self._tell_of_move(folder.set_aside(folder.of_winner), "the earlier winner")
        summary, conclusion = summary_table(view, ranking), None
        if ranking.rows:
            write_table(folder.summary, summary)
        if ranking.ranked:
            on_summary(folder.summary)
            self._show(ranking, "search")
            conclusion = self._write_winner(ranking, next_up, identity)
        if ranking.rows:
            write_search_page(workload, deployment, folder, view, ranking, summary, trials, conclusion)
        if not conclusion:
            raise self._no_winner(ranking, cut_short=bool(next_up))
        written = [path for path in folder.of_winner if path != folder.page_part and path.exists()]
        show_files([*written, *[folder.failures] * bool(ranking.failed), folder.candidates])
        return conclusion

    def _show(self, ranking: Ranking, where: str) -> None:
        view = self.view
        report.show_ranking(view, ranking, self.request.limits.top_n, view.figures(where))

    def _write_winner(self, ranking: Ranking, next_up: str | None, identity: dict[str, Any]) -> Conclusion:
        request, doubts = self.request, report.doubts(self.view, ranking, next_up)
        verdict = Verdict(ranking=ranking, identity=identity, is_finished=not next_up, doubts=doubts)
        told = request.workload.write_winner_files(verdict, request.deployment, self.folder)
        # A launch that will not start, or that trains something else, matters more than a doubt about the order.
        warnings = [*told.warnings, *doubts, *self.warnings]
        next_step = after_a_search(request, ranking, verdict.is_finished, told.next)
        return replace(conclude(self.view, ranking, warnings, told.launch, next_step), report=self.folder.page)

    def _no_winner(self, ranking: Ranking, cut_short: bool) -> NoWinnerError:
        folder = self.folder
        if ranking.failed and not ranking.late:
            why = report.why_every_trial_failed(self.view, ranking.failed, folder.failures, folder.logs, cut_short)
        else:
            why = self.request.workload.why_no_winner(ranking, self.request.deployment, folder.candidates, cut_short)
        return NoWinnerError(why)

    def _tell_of_move(self, earlier: Path | None, whose: str) -> None:
        """The report must not go on showing a winner that no longer is one."""
        if earlier:
            self.folder.set_aside([self.folder.page])
            rewrite_page(self.folder, self.view.title)
            with muted(False):  # even a search that the user did not ask for must say so
                say(f"Moved the results of {whose} to {earlier}.")
