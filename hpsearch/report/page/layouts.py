"""The data behind the page's table and plot: every layout that has an estimate, with the source of each figure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hpsearch.core.estimate import Estimate, Memory
from hpsearch.core.knobs import Knob, shown_knobs
from hpsearch.core.layout import Layout
from hpsearch.core.result import Candidate, Ranking, Result
from hpsearch.core.trial import Outcome, Source, Status
from hpsearch.core.units import GIB
from hpsearch.report.breakdown import label_of
from hpsearch.report.page.rendering import rounded
from hpsearch.report.view import Cells, View

Predict = Callable[[Layout, Estimate], Cells]  # the summary's columns, for a layout that is not in the summary

_MEMORY = "Peak Memory GiB"
# The columns that can stand for speed, each with the title of its axis.
_SPEEDS = {
    "Tokens per Second": "Tokens per second",
    "Samples per Second": "Samples per second",
    "Throughput per GPU [samples/sec/gpu]": "Samples per second per GPU",
    "Output Tokens per Second per GPU": "Output tokens per second per GPU",
}
_SHARES = 10_000  # the parts of a total are whole numbers of so many, which keeps the page small
_NOT_RUN = Outcome(Status.OK)


class Row(NamedTuple):
    """It is written as a JSON list, since thousands of rows would repeat the keys of an object."""

    name: str
    group: str  # a key of GROUPS in scripts/layouts.js
    knobs: list[int]
    figures: list[Any]
    model_time: float  # by the cost model, whatever was observed
    model_gib: float
    time_shares: list[int]
    memory_shares: list[int]
    reason: str
    result: dict[str, Any] | None  # of a layout that was ranked, tried or set aside


@dataclass(frozen=True)
class Layouts:
    view: View
    ranking: Ranking
    summary: Sequence[Cells]
    candidates: Sequence[Candidate]
    baseline: Layout | None
    predict: Predict

    @property
    def figures(self) -> dict[str, str]:
        """The summary's columns that the table shows beside time and memory, by their headings."""
        shown = dict(self.view.figures("page")) | {self.view.cost_column: self.view.cost_column}
        return {
            heading: column
            for heading, column in shown.items()
            if column != _MEMORY and any(row.get(column) is not None for row in self.summary)
        }

    def results(self) -> Iterator[tuple[Result, str, Cells | None]]:
        """Yields each layout's result, its group and its row of the summary. The search's own results come first."""
        ranking = self.ranking
        for (rank, result), cells in zip(ranking.rows, self.summary, strict=True):
            yield result, {1: "winner", None: "unranked"}.get(rank, "ranked"), cells
        for result in ranking.failed:
            yield result, "unranked" if result.step_time else "failed", None
        listed = {result.layout for result in (*ranking.ranked, *ranking.late, *ranking.failed)}
        for row in self.candidates:
            if row.estimate and row.layout not in listed:
                yield _as_predicted(row, row.estimate), "fits" if row.status is Status.OK else "large", None

    def data(self, results: Sequence[tuple[Result, str, Cells | None]]) -> dict[str, Any]:
        view, figures = self.view, self.figures
        knobs = shown_knobs([result.layout for result, _, _ in results], view.knobs)
        rows = [self._row(*one, knobs, figures.values()) for one in results]
        speed = next(column for column in _SPEEDS if column in figures.values())
        capacity = view.job.hardware.device.memory_bytes / GIB
        return {
            "fields": Row._fields,
            "rows": rows,
            "knobs": [self._described(knob, {row.knobs[at] for row in rows}) for at, knob in enumerate(knobs)],
            "figures": list(figures),
            "speed": {"figure": list(figures.values()).index(speed), "title": _SPEEDS[speed]},
            "timing": {"noun": view.timing.noun, "unit": view.timing.unit},
            "time_parts": list(view.time_parts(results[0][0])),
            "memory_parts": list(map(label_of, Memory._fields)),
            "capacity": rounded(capacity),
            "usable": rounded(capacity * (1 - view.memory_headroom)),
            "is_training": not view.job.generation,
            "has_traffic": bool(view.job.traffic),
        }

    def _row(
        self, result: Result, group: str, cells: Cells | None, knobs: Sequence[Knob], columns: Iterable[str]
    ) -> Row:
        view, layout, estimate = self.view, result.layout, result.estimate
        seconds, size = estimate.step_time, estimate.memory.total
        is_candidate = result.outcome is _NOT_RUN
        if cells is None:
            cells = self._cells_outside_summary(result)
        return Row(
            name=view.name_of(layout),
            group=group,
            knobs=[knob.stated_in(layout) for knob in knobs],
            figures=[rounded(cells.get(column), 5 if is_candidate else 8) for column in columns],
            model_time=rounded(seconds * view.timing.per_second),
            model_gib=rounded(size / GIB),
            time_shares=_shares(view.time_parts(result).values(), seconds) if seconds else [],
            memory_shares=_shares(estimate.memory, size),
            reason=result.message,
            result=None if is_candidate else self._observed(result, cells),
        )

    def _cells_outside_summary(self, result: Result) -> Cells:
        """A layout that was timed and then not ranked must not show predicted figures beside its measured time."""
        view, layout = self.view, result.layout
        if not result.step_time:
            return self.predict(layout, result.estimate)
        cost: Cells = {view.cost_column: view.cost(result)} if view.price else {}
        if result.outcome is _NOT_RUN:
            return self.predict(layout, result.estimate) | cost
        return view.layout_cells(layout) | view.summary_cells(result, self.ranking) | cost

    def _described(self, knob: Knob, values: set[int]) -> dict[str, Any]:
        """Under traffic, the knobs' own phrases are those of training, so their columns' names are used instead."""
        has_traffic = bool(self.view.job.traffic)
        return {
            "name": knob.name,
            "label": knob.label,
            "off": knob.off,
            "phrases": {one: f"{knob.column} {one}" if has_traffic else knob.phrase(one) for one in sorted(values)},
            "words": {one: _word(knob.spelled(one)) for one in sorted(values)} if knob.words else None,
        }

    def _observed(self, result: Result, cells: Cells) -> dict[str, Any]:
        view, posterior, scale = self.view, result.posterior, self.view.timing.per_second
        interval = time_interval(result)
        return {
            "config_name": view.config_name(view.name_of(result.layout)),
            "rank": cells.get("Rank"),
            "is_tied": bool(cells.get("Tied With Best")),
            "is_own": result.layout == self.baseline,
            "status": result.status,
            "time": rounded(result.step_time and result.step_time * scale, 8),
            "time_source": time_source(result),
            "interval": interval and [rounded(end * scale, 8) for end in interval],
            "gib": rounded(result.peak_bytes and result.peak_bytes / GIB, 8),
            "memory_source": memory_source(result),
            "fit_chance": posterior and rounded(min(posterior.fit_chance, 0.99), 2),
            "extras": [f"{name}={value}" for name, value in result.layout.extras],
        }


def time_source(result: Result) -> Source:
    """A trace observes no time, and neither does a trial that failed."""
    is_timed = result.step_time and result.source in (Source.MEASURED, Source.PROFILED)
    return result.source if is_timed else Source.PREDICTED


def memory_source(result: Result) -> Source:
    if not result.peak_bytes or not (result.outcome.device_bytes or result.outcome.allocated_bytes):
        return Source.PREDICTED
    return result.source if result.source in (Source.MEASURED, Source.TRACED) else Source.PREDICTED


def time_interval(result: Result) -> tuple[float, float] | None:
    """Returns the 95% interval of a measured time, or the 80% interval of a predicted one, if it has one."""
    if time_source(result) is Source.MEASURED:
        bar = result.error_bar
        return (max(result.seconds - bar, 0), result.seconds + bar) if bar else None
    return (result.posterior.low, result.posterior.high) if result.posterior else None


def _as_predicted(row: Candidate, estimate: Estimate) -> Result:
    return Result(
        layout=row.layout,
        source=Source.PREDICTED,
        status=row.status,
        message=row.reason,
        step_time=estimate.step_time or None,  # under traffic, a layout that does not fit has none
        peak_bytes=None,
        outcome=_NOT_RUN,
        estimate=estimate,
    )


def _shares(parts: Iterable[float], total: float) -> list[int]:
    scale = _SHARES / (total or 1)
    return [round(part * scale) for part in parts]


def _word(spelled: int | str) -> str:
    return ("off", "on")[spelled] if isinstance(spelled, bool) else str(spelled)
