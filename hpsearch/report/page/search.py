"""One search's part of the page."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hpsearch.core.result import Candidate
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.core.units import GIB
from hpsearch.cost.model import CostModel
from hpsearch.report.conclusion import Conclusion
from hpsearch.report.page.charts import Chart
from hpsearch.report.page.launch_files import Listing, listing
from hpsearch.report.page.layouts import Layouts, memory_source, time_interval, time_source
from hpsearch.report.page.rendering import render, rounded
from hpsearch.report.page.stages import pipelines
from hpsearch.report.page.trials import cost_of_search, timed_trials
from hpsearch.report.terminal import figure
from hpsearch.report.view import View

_MOST_REASONS = 12
_ALWAYS_ITEMISED = 10  # rows whose stages are shown however many they have


def search_part(
    layouts: Layouts,
    conclusion: Conclusion | None,
    *,
    cost: CostModel | None,
    trials: Sequence[Trial],
    notes: Sequence[str],
    files: Sequence[Listing],
    opens_files: bool,
) -> str:
    """`cost` is the cost model of a training search. There is no conclusion if no layout meets the limits."""
    view, ranking, results = layouts.view, layouts.ranking, list(layouts.results())
    data = layouts.data(results) | {
        "pipelines": pipelines(cost, [result.layout for result, _, _ in results], _ALWAYS_ITEMISED) if cost else {},
        "trials": timed_trials(view, trials) if ranking.source is Source.MEASURED else [],
    }
    trade_off = None
    if not cost:  # that of training is speed against memory, which every search has
        heading, chart, caption = view.chart(ranking)
        trade_off, data["trade_off"] = {"heading": heading, "caption": caption}, _chart_data(chart)
    return render(
        "search",
        view=view,
        label="Training" if cost else view.name.capitalize(),
        job=[*view.job_lines(), *notes],
        source=ranking.source,
        conclusion=conclusion,
        no_winner=None if conclusion else view.winner_sentence(ranking),
        tiles=_tiles(layouts) if conclusion else [],
        listing=listing,
        files=files,
        opens_files=opens_files,
        cost=cost_of_search(view, ranking, layouts.candidates, trials),
        data=data,
        trade_off=trade_off,
        failed=[(view.name_of(result.layout), result) for result in ranking.failed],
        refusals=_refusals(view, layouts.candidates),
    )


def _tiles(layouts: Layouts) -> list[tuple[str, str, str, str]]:
    """Returns row 1's main figures, each as its heading, its value, its source and a remark."""
    winner, cells, timing = layouts.ranking.ranked[0], layouts.summary[0], layouts.view.timing
    source, scale, remark = time_source(winner), timing.per_second, ""
    if interval := time_interval(winner):
        level = "95%" if source is Source.MEASURED else "80%"
        remark = f"{level}: {figure(interval[0] * scale)} to {figure(interval[1] * scale)}"
    peak, capacity = winner.peak_bytes or winner.estimate.memory.total, layouts.view.job.hardware.device.memory_bytes
    tiles = [
        (f"Time per {timing.noun}", f"{figure(winner.seconds * scale)} {timing.unit}", source.value, remark),
        ("Peak memory", f"{figure(peak / GIB)} GiB", memory_source(winner).value, f"of {figure(capacity / GIB)} GiB"),
    ]
    for heading, column in layouts.figures.items():
        if isinstance(value := cells[column], float):
            is_mixed = column == "Speedup" and layouts.ranking.source is not Source.MEASURED
            text = f"{value:.1%}" if column.endswith("MFU") else figure(value)
            tiles.append((heading, text, (Source.PREDICTED if is_mixed else source).value, ""))
    return tiles


def _chart_data(chart: Chart) -> dict[str, Any]:
    return {
        "x": chart.x_title,
        "y": chart.y_title,
        "points": [(rounded(point.x), rounded(point.y), point.label) for point in chart.points],
        "lines": [
            {"label": line.label, "points": [list(map(rounded, spot)) for spot in line.points]} for line in chart.lines
        ],
    }


def _refusals(view: View, candidates: Sequence[Candidate]) -> list[tuple[int, str, str]]:
    """Returns the commonest reasons, each with a count and an example. Those that differ only in numbers are one."""
    alike: dict[str, list[Candidate]] = defaultdict(list)
    for row in candidates:
        if row.status is not Status.OK:
            alike[re.sub(r"^stage \d+ |[\d.,]+", "", row.reason)].append(row)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_MOST_REASONS]
    return [(len(rows), view.name_of(rows[0].layout), rows[0].reason) for rows in commonest]
