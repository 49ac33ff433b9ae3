"""The interface between the search and a workload: pretraining, fine-tuning or serving."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from hpsearch.backends.base import Backend
from hpsearch.core.job import Job
from hpsearch.core.profile import Profile
from hpsearch.core.request import StrategyName
from hpsearch.core.result import Ranking
from hpsearch.core.space import Space
from hpsearch.core.trial import Source
from hpsearch.plan.base import Plan
from hpsearch.report.conclusion import Step
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.view import View
from hpsearch.search.methods import Method
from hpsearch.search.ranking import rank_as_planned
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.own_job import OwnJob


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What the winner will be launched with."""

    engine: Trainer  # which the ranking is for
    production: Trainer | None  # the user's
    others: Sequence[Trainer] = ()  # which get launch files too, with their default options
    profile_of: Callable[[Trainer], Profile]
    backends: Sequence[Backend]  # the chosen one first
    time_limit: str | None
    arguments: tuple[str, ...]  # which would start this search again
    own_job: OwnJob | None = None  # that the search started from
    price: float | None = None  # of one of its devices for an hour
    notes: tuple[str, ...] = ()  # what was assumed on the user's behalf

    @property
    def own_trainers(self) -> list[Trainer]:
        """The trainers that the user named and that have launch files."""
        return [trainer for trainer in (self.production, self.engine) if trainer and not trainer.is_builtin]

    @property
    def exported(self) -> list[Trainer]:
        return list({trainer.key: trainer for trainer in (*self.others, *reversed(self.own_trainers))}.values())


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How a search ended."""

    ranking: Ranking
    identity: dict[str, Any]
    is_finished: bool
    doubts: Sequence[str]


@dataclass(frozen=True)
class Instructions:
    """What the user is told about the winner's launch files."""

    launch: Step
    warnings: Sequence[str] = ()
    next: Step | None = None  # if the workload knows a better one than the usual


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    job: Job
    profile: Profile
    space: Space
    size_name: str  # "7b" of gpt3/7b

    lists_every_prediction: ClassVar[bool] = False  # in its summary, rather than the best few

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def evidence(self, testbed: Testbed, *, new_trials: bool) -> tuple[Source, str]:
        """The strongest evidence that can be had here, and the reason why no stronger can."""

    def to_measure(self, testbed: Testbed) -> tuple[str, ...]:
        """The arguments that trials need, beside a place to run."""
        return ()

    def given(self, source: Source) -> Self:
        """This workload as it is planned when that is the evidence."""
        return self

    @abstractmethod
    def method(self, source: Source, testbed: Testbed, strategy: StrategyName, top_n: int) -> Method: ...

    def as_planned(self, top_n: int | None) -> Ranking:
        return rank_as_planned(self.plan, top_n)

    @abstractmethod
    def identity(self, source: Source, engine: dict[str, Any]) -> dict[str, Any]:
        """What makes two runs the same search."""

    @property
    @abstractmethod
    def plan_identity(self) -> dict[str, Any]: ...

    @abstractmethod
    def view(self, deployment: Deployment) -> View: ...

    @abstractmethod
    def folder(self, root: Path) -> ResultsFolder: ...

    def write_plan_files(self, folder: ResultsFolder) -> None:  # noqa: B027 (most have none)
        """Writes any files that a plan has beside its table of candidates."""

    def advice(self, deployment: Deployment, *, only_plans: bool) -> list[str]:
        """Says how a change to the job could give a better plan."""
        return []

    def another_trainer(self, deployment: Deployment) -> Step | None:
        """If the user's trainer cannot build the model, the same command for a trainer that can."""
        return None

    @abstractmethod
    def why_no_winner(self, ranking: Ranking, deployment: Deployment, candidates: Path, cut_short: bool) -> str:
        """Explains a search without a winner, unless the cause is that every trial failed."""

    @abstractmethod
    def write_winner_files(self, verdict: Verdict, deployment: Deployment, folder: ResultsFolder) -> Instructions: ...
