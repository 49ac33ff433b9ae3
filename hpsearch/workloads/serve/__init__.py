"""Serving a static batch: the most samples a second on each GPU, within a limit on the batch's latency."""

import math
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hpsearch.core.files import write_atomically
from hpsearch.core.request import StrategyName
from hpsearch.core.result import Ranking
from hpsearch.core.serving import Server, replica_of
from hpsearch.core.trial import Source
from hpsearch.report.conclusion import Step
from hpsearch.report.folder import ResultsFolder
from hpsearch.search.evidence import choose_serving_evidence
from hpsearch.search.identity import serving_identity
from hpsearch.search.methods import Measuring, Method, Predicting
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.builtin import whole
from hpsearch.trainers.script import Script
from hpsearch.workloads.base import Deployment, Instructions, Verdict
from hpsearch.workloads.serve.base import Served
from hpsearch.workloads.serve.plan import ServingPlan
from hpsearch.workloads.serve.strategy import Batches
from hpsearch.workloads.serve.view import ServingView


@dataclass(frozen=True, kw_only=True)
class Serve(Served):
    profile_if_predicted: Server  # whose speeds decide where nothing is run
    script: str  # the name of the winner's launch file
    max_latency: float = math.inf  # seconds

    @cached_property
    def plan(self) -> ServingPlan:
        stored = self.checkpoint if self.profile.loads_quantized else None
        return ServingPlan(self.job, self.profile, self.space, self.max_latency, stored)

    def evidence(self, testbed: Testbed, *, new_trials: bool) -> tuple[Source, str]:
        largest = max(self.plan.valid, key=lambda layout: layout.world_size, default=None)
        job = replica_of(self.job, largest) if largest else self.job
        return choose_serving_evidence(job, testbed, new_trials=new_trials)

    def given(self, source: Source) -> Self:
        is_other = self.profile != self.profile_if_predicted or whole.is_limited(self.space)
        if source is Source.PREDICTED and is_other:
            return replace(self, profile=self.profile_if_predicted, space=whole.unlimited(self.space))
        return self

    def method(self, source: Source, testbed: Testbed, strategy: StrategyName, top_n: int) -> Method:
        if source is Source.PREDICTED:
            return Predicting(self.plan)
        exhaustive, fills_memory = strategy == "grid", not testbed.trainer.runs_our_code
        when_done = "no other batch can fit and meet the limit" if exhaustive else "no untried batch is likely to win"
        batches = Batches(self.plan, top_n, exhaustive, fills_memory)
        return Measuring(self.plan, batches, batches.untried, when_done)

    def identity(self, source: Source, engine: dict[str, Any]) -> dict[str, Any]:
        return serving_identity(self.job, source, engine)

    def view(self, deployment: Deployment) -> ServingView:
        return ServingView(**self._view_fields(deployment), max_latency=self.max_latency)

    def folder(self, root: Path) -> ResultsFolder:
        return ResultsFolder(
            root,
            candidates="inference_candidates.csv",
            logs="inference_logs",
            summary="inference_summary.csv",
            failures="inference_failed_jobs.csv",
            page_part=".inference.html",
            of_winner=[f"launch/{self.script}"],
        )

    def advice(self, deployment: Deployment, *, only_plans: bool) -> list[str]:
        server = deployment.production
        lack = only_plans and server and server.job_refusal(self.job)
        return [f"A search would write no {self.script}: {server.name} {lack}."] if server and lack else []

    def why_no_winner(self, ranking: Ranking, deployment: Deployment, candidates: Path, cut_short: bool) -> str:
        view = self.view(deployment)
        if ranking.late:
            fix = "Raise limit_search_runs" if cut_short else "Raise the limit, allow a larger TP or shorten output_len"
            return f"{view.winner_sentence(ranking)} {view.provenance(ranking)} {fix}."
        fix = ""
        if self._closest_to_fitting.estimate:
            nodes = self.plan.nodes_that_fit()
            fix = f"With num_nodes={nodes}, one is predicted to fit." if nodes else view.if_too_large
        return self._nothing_fits(view, fix, candidates)

    def write_winner_files(self, verdict: Verdict, deployment: Deployment, folder: ResultsFolder) -> Instructions:
        """Writes a script with the best-ranked layout that the server can run."""
        server, ranking, view, path = (
            deployment.production,
            verdict.ranking,
            self.view(deployment),
            folder.launch / self.script,
        )
        assert server
        lack = server.job_refusal(self.job)
        reasons = [f"{server.name} {lack}" if lack else server.refusal(self.job, one.layout) for one in ranking.ranked]
        if all(reasons):
            folder.set_aside([path])
            return Instructions(Step(f"No {path.name} is written: {reasons[0]}."))
        result = ranking.ranked[(row := reasons.index(None) + 1) - 1]
        passed_over = [f"Row 1 is passed over: {reasons[0]}."] if row > 1 else []
        remarks = [
            f"For {server.title}: row {row} of {folder.summary.name}, {view.describe(result)}.",
            *(view.provenance(ranking), *passed_over, *verdict.doubts, *view.model_notes(), *deployment.notes),
        ]
        script = server.script(self.job, result.layout)
        write_atomically(path, script.text(remarks))
        warnings = [f"{path.name} has row {row}. {reason}" for reason in passed_over]
        return Instructions(starting(path, server, script), warnings)


def starting(path: Path, server: Trainer, script: Script) -> Step:
    return Step(" ".join([f"This script is for {server.name}.", *script.usage.splitlines()]), shlex.quote(str(path)))
