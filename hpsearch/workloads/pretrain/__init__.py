"""Pretraining: the least time for an optimizer step over the global batch."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from hpsearch.core.identity import fingerprint
from hpsearch.core.observed import Observed
from hpsearch.core.request import StrategyName
from hpsearch.core.result import Ranking, Result
from hpsearch.core.trial import Source
from hpsearch.cost.model import CostModel
from hpsearch.plan.advice import why_nothing_fits
from hpsearch.plan.gains import ADVISERS
from hpsearch.plan.training import TrainingPlan
from hpsearch.report.conclusion import Step
from hpsearch.report.folder import ResultsFolder
from hpsearch.search.evidence import choose_evidence
from hpsearch.search.extra_knobs import WithExtraKnobs
from hpsearch.search.identity import job_identity, search_identity
from hpsearch.search.informed import Cautious, Informed
from hpsearch.search.methods import Measuring, Method, method_for
from hpsearch.search.ranking import in_order, rank
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.builtin import whole
from hpsearch.workloads.base import Deployment, Instructions, Verdict, Workload
from hpsearch.workloads.pretrain import configs
from hpsearch.workloads.pretrain.gain import how_to_confirm
from hpsearch.workloads.pretrain.handover import another_trainer
from hpsearch.workloads.pretrain.launch import Launches, for_own_job
from hpsearch.workloads.pretrain.own_file import write_own_file
from hpsearch.workloads.pretrain.view import TrainingView


@dataclass(frozen=True, kw_only=True)
class Pretrain(Workload):
    tokens: float = 300e9  # of the whole run
    max_days: float = 10
    node_counts: tuple[int, ...] = ()  # for a plan to compare; the job has one of them
    observed: tuple[Observed, ...] = ()

    cost_model: ClassVar[type[CostModel]] = CostModel
    view_type: ClassVar[type[TrainingView]] = TrainingView

    @cached_property
    def plan(self) -> TrainingPlan:
        return TrainingPlan(self.job, self.profile, self.space, self.cost_model)

    def evidence(self, testbed: Testbed, *, new_trials: bool) -> tuple[Source, str]:
        """If the engine cannot split this model, a prediction that can is worth more than a trace of whole replicas."""
        source, why = choose_evidence(self.job, self.profile, testbed, new_trials=new_trials)
        if source is Source.TRACED and testbed.settings.mode == "auto" and whole.is_limited(self.space):
            best = self.given(Source.PREDICTED).plan.best()
            if not best or whole.splits_model(best) or not self.plan.best():
                return Source.PREDICTED, f"the built-in engine cannot split {self.job.model.family}, as this job needs"
        return source, why

    def given(self, source: Source) -> Self:
        if source is not Source.PREDICTED or not whole.is_limited(self.space):
            return self
        return replace(self, space=whole.unlimited(self.space), profile=whole.as_if_it_could_split(self.profile))

    def method(self, source: Source, testbed: Testbed, strategy: StrategyName, top_n: int) -> Method:
        if source is Source.PREDICTED:
            return self._predicting(top_n)
        method = method_for(self.plan, source, strategy, top_n, self.observed)
        return WithExtraKnobs(method) if self.space.extra_knobs and isinstance(method, Measuring) else method

    def as_planned(self, top_n: int | None) -> Ranking:
        results = (method := self._predicting(top_n)).results([])
        if isinstance(method, Cautious):
            return in_order(self.plan, results, top_n)
        return rank(self.plan, Source.PREDICTED, results, top_n)

    def planned_winner(self) -> Result | None:
        method = self._predicting(1)
        return method.winner() if isinstance(method, Cautious) else next(iter(self.as_planned(1).ranked), None)

    def _predicting(self, top_n: int | None) -> Method:
        if self.observed or self.space.baseline:
            return Informed(self.plan, observed=self.observed)
        return Cautious(self.plan, top_n=top_n)

    def identity(self, source: Source, engine: dict[str, Any]) -> dict[str, Any]:
        return search_identity(self.job, source, engine)

    @property
    def plan_identity(self) -> dict[str, Any]:
        return job_identity(self.job) | {"trainer": self.profile.name}

    def view(self, deployment: Deployment) -> TrainingView:
        production = deployment.production
        return self.view_type(
            job=self.job,
            profile=self.profile,
            size_name=self.size_name,
            memory_headroom=self.space.memory_headroom,
            timed_with=deployment.engine.timed_with,
            tokens=self.tokens,
            node_counts=self.node_counts,
            baseline=self.space.baseline,
            extra_knobs=self.space.extra_knobs,
            runs_whole=whole.is_limited(self.space),
            own_engine=production.recipe.trainer if production and production.runs_trials else None,
        )

    def folder(self, root: Path) -> ResultsFolder:
        nodes = f"{self.job.hardware.num_nodes}nodes"
        return ResultsFolder(
            root,
            candidates="candidates.csv",
            logs="training_logs",
            summary=f"final_summary_{nodes}.csv",
            failures=f"failed_jobs_{nodes}.csv",
            page_part=".training.html",
            of_plan=[configs.BASE_FILE],
            of_winner=[self._optimal_file, "launch"],
        )

    def write_plan_files(self, folder: ResultsFolder) -> None:
        configs.write_base_config(folder.root / configs.BASE_FILE, self._described, self.space)

    def advice(self, deployment: Deployment, *, only_plans: bool) -> list[str]:
        return list(filter(None, (advise(self.plan) for advise in ADVISERS)))

    def another_trainer(self, deployment: Deployment) -> Step | None:
        return another_trainer(self.job, deployment)

    def why_no_winner(self, ranking: Ranking, deployment: Deployment, candidates: Path, cut_short: bool) -> str:
        return f"{why_nothing_fits(self.plan)} Every layout's reason is in {candidates}."

    def write_winner_files(self, verdict: Verdict, deployment: Deployment, folder: ResultsFolder) -> Instructions:
        view, search = self.view(deployment), fingerprint(verdict.identity)
        winner = configs.winner_description(view, verdict.ranking.ranked[0], verdict.identity["engine"])
        winner["evidence"] |= {"search_finished": verdict.is_finished, "fingerprint": search}
        configs.write_config(folder.final / self._optimal_file, self._described | winner)
        if deployment.own_job:
            is_remote = deployment.backends[0].is_remote
            how = how_to_confirm(verdict.ranking, self.space, deployment.arguments, self.job.hardware, is_remote)
            trainer = deployment.production or deployment.engine
            files, launch = for_own_job(view, deployment, folder, verdict.ranking.ranked[0].layout)
            told = write_own_file(deployment.own_job, trainer, self.job, verdict.ranking, folder, files)
            return Instructions(launch or told.launch, told.warnings, how)
        return Launches(view, deployment, verdict, self.plan).write(folder)

    @property
    def _optimal_file(self) -> str:
        return f"optimal_config_{self.size_name}_{self.job.hardware.num_nodes}nodes.yaml"

    @property
    def _described(self) -> dict[str, Any]:
        return configs.job_description(self.job, self.profile, self.tokens)
