"""A line for each finished trial, under which a terminal also shows what is running and how long is left."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self

from rich.status import Status as Spinner
from rich.text import Text

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result
from hpsearch.core.trial import Order, Trial
from hpsearch.core.units import counted
from hpsearch.report.terminal import console, show

Summary = Callable[[Trial, Result | None], str]


class LiveProgress:
    def __init__(self, name: Callable[[Layout], str], summary: Summary, on_trial: Callable[[int, Trial], None]) -> None:
        self._name, self._summary, self._on_trial = name, summary, on_trial
        self._console = console()
        self._started_at: dict[Layout, float] = {}
        self._durations: list[float] = []  # with the time in a cluster's queue
        self._in_line = 0
        self._spinner = Spinner(self, console=self._console)

    def __enter__(self) -> Self:
        self._spinner.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._spinner.stop()

    def __rich__(self) -> Text:
        """The spinner asks for this several times a second, from its own thread."""
        if not (running := self._started_at):
            return Text()
        layout, start = next(iter(running.items()))
        elapsed = time.monotonic() - start
        times = clock(elapsed)
        if self._durations:
            usual = statistics.median(self._durations)
            left = max(usual - elapsed, 0) + usual * math.ceil(self._in_line / len(running))
            times += f" of ~{clock(usual)}, ~{clock(left)} left"
            times += f" with {counted(self._in_line, 'more trial')}" * bool(self._in_line)
        names = self._name(layout) + f" +{len(running) - 1}" * (len(running) > 1)
        return Text(f"{times}  {names}", no_wrap=True, overflow="ellipsis")

    def started(self, orders: list[Order], in_line: int) -> None:
        self._started_at = {order.layout: self._started_at.get(order.layout, time.monotonic()) for order in orders}
        self._in_line = in_line

    def waiting(self) -> None:
        if not self._console.is_terminal:  # a log has no spinner
            show(f"      {self.__rich__().plain}")

    def finished(self, number: int, trial: Trial, results: Sequence[Result]) -> None:
        self._durations.append(time.monotonic() - self._started_at.get(trial.layout, time.monotonic()))
        self._started_at = {layout: start for layout, start in self._started_at.items() if layout != trial.layout}
        self._on_trial(number, trial)
        result = next((result for result in results if result.layout == trial.layout), None)
        show(f"{number:>4}  {self._name(trial.layout):<34}  {self._summary(trial, result)}")


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
