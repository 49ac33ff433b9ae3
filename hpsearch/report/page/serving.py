"""The inference search's part of the page."""

from collections.abc import Sequence

from hpsearch.core.files import write_atomically
from hpsearch.core.result import Result
from hpsearch.core.serving import ServingRequest, Standing, latency_of, name_of, throughput_of
from hpsearch.report import serving
from hpsearch.report.csvfile import read_rows
from hpsearch.report.folder import ServingFolder
from hpsearch.report.page.charts import Chart, Line, Point, kind_of, limit_line, scatter
from hpsearch.report.page.rendering import render


def write_serving_part(
    folder: ServingFolder,
    request: ServingRequest,
    standings: Sequence[Standing],
    failed: Sequence[Result],
    doubts: Sequence[str],
) -> None:
    """After the summary, whose figures it shows."""
    first = standings[0]
    verdict = "The best serving layout is" if first.rank else "No layout meets the latency limit. The closest is"
    part = render(
        "serving",
        doubts=doubts,
        failed=[(name_of(result.layout), result) for result in failed],
        job=[*serving.job_lines(request), *request.notes],
        winner=f"{verdict} {serving.describe(first.result)}.",
        evidence=serving.provenance(request, first.result.source),
        rows=read_rows(folder.summary),
        frontier=_frontier(standings, request.latency_limit),
    )
    write_atomically(folder.page_part, part)


def _frontier(standings: Sequence[Standing], max_latency: float) -> Chart:
    def point(row: Standing) -> Point:
        result = row.result
        return Point(latency_of(result) * 1000, throughput_of(result), kind_of(row.rank), name_of(result.layout))

    points = [point(row) for row in reversed(standings)]  # so that the winner is drawn on top
    best = sorted((one.x, one.y) for one in (point(row) for row in standings if row.on_frontier))
    lines = [Line(best, "frontier"), *limit_line(max_latency * 1000, "latency limit", points)]
    return scatter("Latency, ms", "Samples a second on each GPU", points, lines)
