"""What a workload tells the report: its columns, its figures and its sentences."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.knobs import Knob, name_of
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.core.result import Candidate, Ranking, Result
from hpsearch.core.trial import Source, Status
from hpsearch.core.units import counted
from hpsearch.report.breakdown import label_of
from hpsearch.report.page.charts import Chart

Cells = dict[str, object]  # by column


@dataclass(frozen=True)
class Columns:
    """The columns of each CSV. Their names are a contract with users' scripts."""

    summary: Sequence[str]
    failures: Sequence[str]
    candidates: Sequence[str]


@dataclass(frozen=True)
class Timing:
    """What a trial times."""

    noun: str
    unit: str
    per_second: float  # how many of that unit make a second
    column: str
    error_column: str
    predicted_heading: str  # in the terminal, where room is short


@dataclass(frozen=True, kw_only=True)
class View(ABC):
    job: Job
    profile: Profile
    size_name: str  # "7b" of gpt3/7b
    memory_headroom: float
    timed_with: str
    price: float | None = None  # of a device for an hour

    name: ClassVar[str]  # the id of its table in the report
    qualifier: ClassVar[str] = ""  # a word that tells its layouts and trials from those of training
    knobs: ClassVar[Sequence[Knob]]
    columns: ClassVar[Columns]
    timing: ClassVar[Timing]
    cost_column: ClassVar[str]  # which its summary has if there is a price
    if_too_large: ClassVar[str]  # what the user can do

    @property
    def title(self) -> str:
        return f"{self.job.model.family}/{self.size_name}"

    @property
    def card_caveat(self) -> str:
        """A sentence and a space, for a prediction on a GPU that no real run has been compared with."""
        device = self.job.hardware.device
        return f"The efficiencies of {device.name} are assumed. " * (device.kind == "cuda" and not device.fitted)

    def name_of(self, layout: Layout) -> str:
        return name_of(layout, self.knobs)

    def summary_columns(self, ranking: Ranking) -> Sequence[str]:
        return (*self.columns.summary, *[self.cost_column] * bool(self.price))

    @abstractmethod
    def config_name(self, layout_name: str) -> str: ...

    @abstractmethod
    def cost(self, result: Result) -> float | None:
        """The value for `cost_column`, or None if there is no price."""

    @abstractmethod
    def cost_sentence(self, ranking: Ranking) -> str | None:
        """Says what the winner costs, if there is a price."""

    def layout_cells(self, layout: Layout) -> Cells:
        """The cells that describe a layout, apart from its knobs."""
        return {}

    def trial_figures(self, result: Result) -> str:
        """What follows a trial's time in the terminal."""
        return ""

    def legend(self) -> str | None:
        """Explains those headings of the terminal's table that are not plain."""
        return None

    def time_parts(self, result: Result) -> dict[str, float]:
        """Predicted seconds, by their labels."""
        return {label_of(part): value for part, value in result.estimate.time._asdict().items()}

    @abstractmethod
    def predicted_cells(self, layout: Layout, estimate: Estimate) -> Cells: ...

    @abstractmethod
    def timing_cells(self, result: Result) -> Cells:
        """The cells that any layout has once it was tried, whether or not it is ranked."""

    @abstractmethod
    def summary_cells(self, result: Result, ranking: Ranking) -> Cells:
        """The cells of the summary that are particular to this workload."""

    @abstractmethod
    def figures(self, where: str) -> Mapping[str, str]:
        """The summary's columns that a "plan", a "search" or the "page" shows beside the time, by their headings."""

    @abstractmethod
    def job_lines(self) -> list[str]:
        """Describes the job. The first line is a heading."""

    @abstractmethod
    def winner_sentence(self, ranking: Ranking) -> str: ...

    def reference_grid(self, candidates: Sequence[Candidate]) -> list[tuple[Layout, float]]:
        """The jobs that bignlp-hp-tool would run, each with its predicted step time, or 0 if it would not fit."""
        return [(row.layout, row.estimate.step_time * (row.status is Status.OK)) for row in candidates if row.estimate]

    def doubts(self, ranking: Ranking) -> list[str]:
        """Warnings about the winner, beyond those that any search can have."""
        return []

    @abstractmethod
    def provenance(self, ranking: Ranking) -> str:
        """Says what was measured and what was predicted."""

    @abstractmethod
    def lead(self, winner: Result, runner_up: Result) -> str:
        """Compares the two, in words that fit "It ... the runner-up"."""

    def gain(self, ranking: Ranking) -> str:
        winner, *others = ranking.ranked
        if not others:
            return "No other layout is ranked, so there is nothing to compare it with."
        name, ties = self.name_of(others[0].layout), sum(map(ranking.ties_with_best, others))
        by = "" if ranking.source is Source.MEASURED else "By the prediction, "
        lead = f"{by}{'it' if by else 'It'} {self.lead(winner, others[0])} the runner-up, {name}."
        tie = f" Within the noise of the runs, it is tied with the {counted(ties, 'row').removeprefix('1 ')} marked =."
        return lead + tie * bool(ties)

    def confidence(self, ranking: Ranking) -> str:
        winner = ranking.ranked[0]
        if ranking.source is not Source.MEASURED:
            return self.provenance(ranking)
        error = f", with a 95% interval of ±{winner.error_bar / winner.seconds:.1%}" if winner.error_bar else ""
        return f"{self.provenance(ranking)} The winner's time comes from {counted(winner.runs, 'run')}{error}."

    @abstractmethod
    def chart(self, ranking: Ranking) -> tuple[str, Chart, str]:
        """The trade-off between its layouts, with a heading and a caption."""


def ahead_by(ratio: float, better: str, equal: str) -> str:
    """Puts a ratio into words. `better` has a place for the percentage."""
    return better.format(f"{ratio - 1:.1%}") if ratio >= 1.0005 else equal
