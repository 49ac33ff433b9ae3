"""report.html: one file that opens offline, drawn from the files that stand in final_result/."""

import math
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hpsearch.core.files import write_atomically
from hpsearch.core.protocol import read_message
from hpsearch.core.request import Request
from hpsearch.report.csvfile import read_rows
from hpsearch.report.folder import ResultsFolder, ServingFolder
from hpsearch.report.page import charts
from hpsearch.report.page.charts import Chart, Line, Point, scatter
from hpsearch.report.page.details import Details, ServingDetails
from hpsearch.report.terminal import figure

Row = dict[str, str]

_KNOBS = ("TP", "PP", "DP", "VP", "CP", "EP", "MBS", "Act Ckpt Layers", "ZeRO Stage", "Offload", "Rollout Chunk")
_WHEN_IDLE = {"VP": "1", "CP": "1", "EP": "1", "Offload": "0", "Rollout Chunk": ""}
_LATENCY, _THROUGHPUT = "Latency [ms]", "Throughput per GPU [samples/sec/gpu]"
_ROOM_TO_DRAW = 8  # a limit that is so many times the fullest layout would squeeze every point into a corner


def write_page(request: Request) -> None:
    """Each half describes its own job, since either search can be run again without the other."""
    training, inference = ResultsFolder(request), ServingFolder(request)
    details = read_message(training.details, Details) if _has_results(training) else None
    served = read_message(inference.details, ServingDetails) if _has_results(inference) else None
    if not (details or served):
        training.set_aside([training.page])
        return
    ranked, failed = (read_rows(path) if details else [] for path in (training.summary, training.failures))
    serving = read_rows(inference.summary) if served else []
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["figure"] = lambda value: figure(float(value)) if value != "" else ""
    page = environment.get_template("report.html.j2").render(
        served=served,
        details=details,
        ranked=ranked,
        failed=failed,
        serving=serving,
        knobs=[knob for knob in _KNOBS if {row[knob] for row in ranked} != {_WHEN_IDLE.get(knob)}],
        memory_chart=details and _speed_against_memory(details, ranked, failed),
        accuracy_chart=_predicted_against_measured([*ranked, *failed]),
        serving_chart=_frontier(serving),
        frame=charts,
    )
    write_atomically(training.page, page)


def _has_results(folder: ResultsFolder) -> bool:
    return all(path.exists() for path in (folder.details, folder.summary, folder.failures))


def _name(row: Row) -> str:
    return row["Config Name"].rpartition("nodes_")[2]


def _speed_against_memory(details: Details, ranked: Sequence[Row], failed: Sequence[Row]) -> Chart:
    """A layout that ran out of memory has no speed, and stands on the axis at its predicted peak."""
    tokens = float(ranked[0]["Tokens per Second"]) * float(ranked[0]["Time per Step"])

    def point(row: Row, kind: str) -> Point:
        speed = tokens / float(row["Time per Step"]) if row["Time per Step"] and kind != "oom" else 0
        return Point(float(row["Peak Memory GiB"] or row["Predicted Peak Memory GiB"]), speed, kind, _name(row))

    points = [point(row, "oom") for row in failed if row["Status"] == "oom"]
    points += [point(row, "unranked") for row in failed if row["Status"] != "oom" and row["Time per Step"]]
    points += [*(point(row, "ranked") for row in ranked[1:]), point(ranked[0], "winner")]
    limit = Line([(details.capacity_gib, 0), (details.capacity_gib, math.inf)], "device limit")
    is_near = details.capacity_gib < _ROOM_TO_DRAW * max(point.x for point in points)
    return scatter("Peak memory, GiB", "Tokens a second", points, [limit] * is_near)


def _predicted_against_measured(rows: Sequence[Row]) -> Chart | None:
    points = [
        Point(float(row["Predicted Time per Step"]), float(row["Time per Step"]), _kind(row), _name(row))
        for row in reversed(rows)
        if row["Source"] == "measured" and row["Time per Step"]
    ]
    if not points:
        return None
    reach = max(min(point.x, point.y) for point in points)
    return scatter(
        "Predicted seconds a step", "Measured seconds a step", points, [Line([(0, 0), (reach, reach)], "equal")]
    )


def _kind(row: Row) -> str:
    return {"1": "winner", "": "unranked"}.get(row.get("Rank", ""), "ranked")


def _frontier(rows: Sequence[Row]) -> Chart | None:
    if not rows:
        return None
    points = [
        Point(
            float(row[_LATENCY]),
            float(row[_THROUGHPUT]),
            _kind(row),
            f"TP {row['TP']}, PP {row['PP']}, batch {row['BS']}",
        )
        for row in rows
    ]
    best = sorted((point.x, point.y) for point, row in zip(points, rows, strict=True) if row["Frontier"] == "True")
    return scatter("Latency, ms", "Samples a second on each GPU", points[::-1], [Line(best, "frontier")] * bool(best))
