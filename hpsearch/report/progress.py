"""A line for each finished trial, under which a terminal also shows what is running."""

from collections.abc import Callable, Sequence
from typing import Self

from rich.console import Console
from rich.status import Status as Spinner

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result
from hpsearch.core.trial import Order, Status, Trial
from hpsearch.core.units import readable
from hpsearch.report.terminal import figure

News = Callable[[Trial, Result | None], str]


def slice_name(layout: Layout) -> str:
    return f"slice_tp{layout.tp}_mbs{layout.mbs}"


class LiveProgress:
    def __init__(self, name: Callable[[Layout], str], news: News, on_trial: Callable[[int, Trial], None]) -> None:
        self._name, self._news, self._on_trial = name, news, on_trial
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner = Spinner("", console=self._console)

    def __enter__(self) -> Self:
        self._spinner.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._spinner.stop()

    def started(self, orders: list[Order]) -> None:
        self._spinner.update(self._name(orders[0].layout) + (f" and {len(orders) - 1} more" if orders[1:] else ""))

    def finished(self, number: int, trial: Trial, results: Sequence[Result]) -> None:
        self._on_trial(number, trial)
        result = next((result for result in results if result.layout == trial.layout), None)
        self._console.print(f"{number:>4}  {self._name(trial.layout):<38}  {self._news(trial, result)}")


def training_news(trial: Trial, result: Result | None) -> str:
    outcome = trial.outcome
    if outcome.pieces:
        return f"{figure(outcome.pieces.layer * 1000)} ms a layer"
    if outcome.status is Status.PRUNED:
        return f"{figure(outcome.step_time or 0)} s a step, pruned"
    verdict = result if result and outcome.status is Status.OK else outcome
    if result is None or verdict.status is not Status.OK:
        return f"{verdict.status}: {verdict.message[:200]}"
    if outcome.step_time is None:
        return f"fits, {readable(result.peak_bytes or 0)}"
    how = ", extrapolated" if outcome.extrapolated else f", run {result.runs}" if result.runs > 1 else ""
    memory = f", {readable(result.peak_bytes)}" if result.peak_bytes else ""
    return f"{figure(outcome.step_time)} s a step{memory}{how}"
