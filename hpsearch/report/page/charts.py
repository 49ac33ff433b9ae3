"""The scatter charts that a view describes and the browser draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpsearch.core.result import Ranking, Result
from hpsearch.core.trial import Status

_ROOM_TO_DRAW = 8  # a limit that is so many times further out would squeeze every point into a corner


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    kind: str  # as `with_kinds` gives it
    label: str  # the layout's name, and anything more after a colon


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]  # a y may be infinite, for the top of the chart
    label: str


@dataclass(frozen=True)
class Chart:
    x_title: str
    y_title: str
    points: Sequence[Point]
    lines: Sequence[Line]


def scatter(x_title: str, y_title: str, points: Sequence[Point], lines: Sequence[Line] = ()) -> Chart:
    return Chart(x_title, y_title, points, lines)


def limit_line(at: float, label: str, points: Sequence[Point]) -> list[Line]:
    """Returns a vertical line at the limit, or none if the limit is far beyond every point."""
    is_near = at < _ROOM_TO_DRAW * max(point.x for point in points)
    return [Line([(at, 0), (at, math.inf)], label)] * is_near


def with_kinds(ranking: Ranking) -> list[tuple[Result, str]]:
    """Returns every result with the kind of point that stands for it. The winner comes last."""
    failed = [(result, "oom" if result.status is Status.OOM else "unranked") for result in ranking.failed]
    return (
        failed + [(result, {1: "winner", None: "unranked"}.get(rank, "ranked")) for rank, result in ranking.rows][::-1]
    )
