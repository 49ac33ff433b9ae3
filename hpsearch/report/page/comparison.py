"""The part of the page that compares cards and node counts."""

import math
from collections.abc import Sequence
from typing import Any

from hpsearch.core.knobs import Knob
from hpsearch.core.money import unit_of
from hpsearch.report.conclusion import Conclusion
from hpsearch.report.page.launch_files import listing
from hpsearch.report.page.rendering import render, rounded
from hpsearch.report.view import Cells, View

_PLOTTED = {
    "card": "Hardware",
    "nodes": "Nodes",
    "days": "Days to Train",
    "days_low": "Days Low",
    "days_high": "Days High",
    "hours": "GPU Hours",
    "cost": "Cost",
}


def comparison_part(
    view: View, rows: Sequence[Cells], chosen: int, max_days: float, conclusion: Conclusion, stamp: str
) -> str:
    """`rows` are those of scaling.csv, and `chosen` is the index of the recommended one."""
    fitting = [row for row in rows if not row.get("Reason")]
    unit = unit_of(view.job.hardware.device)
    options: list[dict[str, Any]] = [
        {key: rounded(row.get(column)) for key, column in _PLOTTED.items()} | {"is_chosen": row is rows[chosen]}
        for row in fitting
    ]
    return render(
        "comparison",
        stamp=stamp,
        job=view.job_lines(),
        conclusion=conclusion,
        listing=listing,
        unit=unit,
        options=[(row, _layout_of(row, view.knobs)) for row in fitting],
        chosen=rows[chosen],
        refused=[row for row in rows if row.get("Reason")],
        has_prices=any(row.get("Cost") for row in fitting),
        max_days=max_days if math.isfinite(max_days) else None,
        data={"options": options, "max_days": rounded(max_days), "unit": unit},
    )


def _layout_of(row: Cells, knobs: Sequence[Knob]) -> str:
    """Puts a row's layout into words. A cell spells its knob's value as a user would."""
    phrases = []
    for knob in knobs:
        cell = row.get(knob.column)
        value = knob.read(str(cell)) if knob.words else cell
        is_implied = knob.follows and value == row.get(knob.follows.upper())
        if isinstance(value, int) and (knob.always_shown or (value != knob.off and not is_implied)):
            phrases.append(knob.phrase(value))
    return ", ".join(phrases)
