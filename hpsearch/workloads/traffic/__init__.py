"""Serving under traffic: the cheapest deployment whose first and further tokens come within the limits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpsearch.core.files import write_atomically
from hpsearch.core.identity import fingerprint, identity_of
from hpsearch.core.layout import Layout
from hpsearch.core.request import StrategyName
from hpsearch.core.result import Ranking
from hpsearch.core.serving import replica_of
from hpsearch.core.traffic import Limits
from hpsearch.core.trial import Source
from hpsearch.core.units import counted
from hpsearch.report.conclusion import Step
from hpsearch.report.folder import ResultsFolder
from hpsearch.search.evidence import choose_serving_evidence
from hpsearch.search.identity import serving_identity
from hpsearch.search.methods import Method, Predicting
from hpsearch.search.ranking import rank
from hpsearch.search.testbed import Testbed
from hpsearch.workloads.base import Deployment, Instructions, Verdict
from hpsearch.workloads.serve import starting
from hpsearch.workloads.serve.base import Served
from hpsearch.workloads.traffic.cache import TOO_LONG
from hpsearch.workloads.traffic.objective import Cheapest, gpus_of, in_words, nodes_of
from hpsearch.workloads.traffic.plan import TrafficPlan
from hpsearch.workloads.traffic.strategy import LoadTesting
from hpsearch.workloads.traffic.view import TrafficView

_SCRIPTS = {"vllm": "vllm.sh", "command": "server.sh"}


@dataclass(frozen=True, kw_only=True)
class ServeTraffic(Served):
    limits: Limits
    most_gpus: int | None  # of all replicas together

    @cached_property
    def plan(self) -> TrafficPlan:
        return TrafficPlan(self.job, self.profile, self.space, self._objective, self.checkpoint, self.most_gpus)

    @property
    def _objective(self) -> Cheapest:
        assert self.job.traffic
        return Cheapest(traffic=self.job.traffic, limits=self.limits)

    def evidence(self, testbed: Testbed, *, new_trials: bool) -> tuple[Source, str]:
        if testbed.trainer.is_builtin:
            return Source.PREDICTED, "only run.engine=vllm or run.engine=command starts a server"
        largest = max((layout for layout, _ in self.plan.choices), key=lambda one: one.world_size, default=None)
        job = replica_of(self.job, largest) if largest else self.job
        return choose_serving_evidence(job, testbed, new_trials=new_trials)

    def to_measure(self, testbed: Testbed) -> tuple[str, ...]:
        return ("run.engine=vllm",) * testbed.trainer.is_builtin

    def method(self, source: Source, testbed: Testbed, strategy: StrategyName, top_n: int) -> Method:
        return Predicting(self.plan) if source is Source.PREDICTED else LoadTesting(self.plan, strategy == "grid")

    def as_planned(self, top_n: int | None) -> Ranking:
        return rank(self.plan, Source.PREDICTED, Predicting(self.plan).results([]), top_n)

    def identity(self, source: Source, engine: dict[str, Any]) -> dict[str, Any]:
        """The limits are not part of it, since a trial keeps the times of all its requests and can be judged again."""
        traffic = identity_of(self._objective.traffic)
        traffic |= {"trace": fingerprint({"trace": traffic["trace"]})} if "trace" in traffic else {}
        return serving_identity(self.job, source, engine) | {"traffic": traffic}

    def view(self, deployment: Deployment) -> TrafficView:
        return TrafficView(**self._view_fields(deployment), objective=self._objective)

    def folder(self, root: Path) -> ResultsFolder:
        return ResultsFolder(
            root,
            candidates="serving_candidates.csv",
            logs="serving_logs",
            summary="serving_summary.csv",
            failures="serving_failed_jobs.csv",
            page_part=".serving.html",
            of_winner=[f"launch/{name}" for name in _SCRIPTS.values()],
        )

    def advice(self, deployment: Deployment, *, only_plans: bool) -> list[str]:
        smallest = min((row.layout.world_size for row in self.plan.fitting), default=0)
        rows = (row for row in self.plan.candidates if TOO_LONG in row.reason and row.layout.world_size < smallest)
        if not (row := next(rows, None)):
            return []
        return [f"A replica of {in_words(row.layout)} is left out: {row.reason}, and that may save GPUs."]

    def why_no_winner(self, ranking: Ranking, deployment: Deployment, candidates: Path, cut_short: bool) -> str:
        view = self.view(deployment)
        if ranking.late:
            fix = (
                "Raise limit_search_runs."
                if cut_short
                else self._with_more_gpus() or "Raise that limit, or change the card or the precision."
            )
            return f"{view.winner_sentence(ranking)} {view.provenance(ranking)} {fix}"
        row = self._closest_to_fitting
        fix = "" if TOO_LONG in row.reason else self._with_more_gpus() or view.if_too_large * bool(row.estimate)
        return self._nothing_fits(view, fix, candidates)

    def _with_more_gpus(self) -> str | None:
        is_listed = "replicas" in self.space.listed
        space = replace(self.space, listed={name: one for name, one in self.space.listed.items() if name != "replicas"})
        if not (self.most_gpus or is_listed) or not (
            best := replace(self, most_gpus=None, space=space).as_planned(None).ranked
        ):
            return None
        layout, each = best[0].layout, self.job.hardware.gpus_per_node
        if (nodes := nodes_of(layout, each)) * each <= (self.most_gpus or math.inf):
            return f"The prediction is that replicas={layout.replicas} would do." if is_listed else None
        return f"The prediction is that {counted(gpus_of(layout), 'GPU')} would do: set num_nodes={nodes}."

    def write_winner_files(self, verdict: Verdict, deployment: Deployment, folder: ResultsFolder) -> Instructions:
        """Writes a script for vLLM, and one for the user's own server if that is another."""
        result, view, launch, refusals = verdict.ranking.ranked[0], self.view(deployment), None, []
        remarks = [view.provenance(verdict.ranking), *verdict.doubts, *view.model_notes(), *deployment.notes]
        for server in {trainer.key: trainer for trainer in deployment.own_trainers}.values():
            path, lack = folder.launch / _SCRIPTS[server.key], server.job_refusal(self.job)
            if refusal := (lack and f"{server.name} {lack}") or server.refusal(self.job, result.layout):
                folder.set_aside([path])
                refusals.append(f"No {path.name} is written: {refusal}.")
                continue
            script = server.script(self.job, result.layout)
            how_many = _how_many(result.layout, self.job.hardware.gpus_per_node)
            script = replace(script, usage=f"{how_many}\n{script.usage}".strip())
            heading = f"For {server.title}: row 1 of {folder.summary.name}, {view.describe(result)}."
            write_atomically(path, script.text([heading, *remarks]))
            launch = starting(path, server, script)
        return Instructions(launch, refusals) if launch else Instructions(Step(" ".join(refusals)))


def _how_many(layout: Layout, gpus_per_node: int) -> str:
    nodes = nodes_of(layout.but(replicas=1), gpus_per_node)
    spread = f"A replica takes {nodes} nodes. Run the script on each, with NODE_RANK and MASTER_ADDR set."
    if layout.replicas == 1:
        return spread * (nodes > 1)
    several = f"It starts one replica. Run {layout.replicas} behind a load balancer"
    if nodes > 1:
        return f"{several}. {spread}"
    gpus = counted(layout.world_size, "GPU")
    return f"{several}, each with a port of its own and {gpus} in its CUDA_VISIBLE_DEVICES."
