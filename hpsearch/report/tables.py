"""The tables of a search, as DataFrames. The CSV files, the terminal, the page and the trackers all read these."""

from collections.abc import Iterable, Sequence

import pandas as pd

from hpsearch.core.estimate import Estimate
from hpsearch.core.layout import Layout
from hpsearch.core.result import Candidate, Ranking, Result
from hpsearch.core.trial import Source
from hpsearch.core.units import in_gib
from hpsearch.report.view import Cells, View


def table_of(columns: Sequence[str], rows: Iterable[Cells]) -> pd.DataFrame:
    """Its cells keep their types, so that a whole number stays one beside an empty cell."""
    return pd.DataFrame([[row.get(column) for column in columns] for row in rows], columns=columns, dtype=object)


def candidates_table(view: View, candidates: Iterable[Candidate]) -> pd.DataFrame:
    rows = (
        layout_cells(view, row.layout, row.estimate)
        | {"Status": row.status, "Reason": row.reason, "Source": Source.PREDICTED}
        for row in candidates
    )
    return table_of(view.columns.candidates, rows)


def failures_table(view: View, failed: Iterable[Result]) -> pd.DataFrame:
    rows = (_result_cells(view, one) | {"Status": one.status, "Error Message": one.message} for one in failed)
    return table_of(view.columns.failures, rows)


def summary_table(view: View, ranking: Ranking) -> pd.DataFrame:
    def cells(rank: int | None, result: Result) -> Cells:
        shared = _result_cells(view, result) | {"Rank": rank, view.cost_column: view.cost(result)}
        if ranking.source is Source.MEASURED:
            shared |= {
                "Tied With Best": rank is not None and ranking.ties_with_best(result),
                view.timing.error_column: result.error_bar and result.error_bar * view.timing.per_second,
                "Confirmed": result.is_confirmed,
            }
        return shared | view.summary_cells(result, ranking)

    return table_of(view.summary_columns(ranking), (cells(rank, result) for rank, result in ranking.rows))


def layout_cells(view: View, layout: Layout, estimate: Estimate | None) -> Cells:
    """A knob that does not apply, such as a DP that would be fractional, is left empty."""
    cells: Cells = {
        knob.column: knob.spelled(value) if (value := knob.stated_in(layout)) >= knob.least else None
        for knob in view.knobs
    }
    cells |= {"Stage Layers": "/".join(map(str, layout.stage_layers)), "Sequence Parallel": layout.sequence_parallel}
    cells |= view.layout_cells(layout)
    if estimate:
        cells |= {"Predicted Peak Memory GiB": in_gib(estimate.memory.total), **view.predicted_cells(layout, estimate)}
    return cells


def _result_cells(view: View, result: Result) -> Cells:
    return {
        **layout_cells(view, result.layout, result.estimate),
        "Peak Memory GiB": in_gib(result.peak_bytes),
        "Source": result.source,
        "Config Name": view.config_name(view.name_of(result.layout)),
        **view.timing_cells(result),
    }
