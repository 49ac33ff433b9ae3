"""Writes report.html, for a search and for a comparison of cards."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from hpsearch.core.estimate import Estimate
from hpsearch.core.files import write_atomically
from hpsearch.core.layout import Layout
from hpsearch.core.result import Ranking
from hpsearch.core.trial import Trial
from hpsearch.plan.training import TrainingPlan
from hpsearch.report.conclusion import Conclusion
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.page.assembly import comparison_stamp, write_page
from hpsearch.report.page.comparison import comparison_part
from hpsearch.report.page.launch_files import listings
from hpsearch.report.page.layouts import Layouts
from hpsearch.report.page.search import search_part
from hpsearch.report.view import Cells, View
from hpsearch.workloads.base import Deployment, Workload
from hpsearch.workloads.pretrain.own_file import DIFF_FILE
from hpsearch.workloads.pretrain.view import TrainingView


def write_search_page(
    workload: Workload,
    deployment: Deployment,
    folder: ResultsFolder,
    view: View,
    ranking: Ranking,
    summary: pd.DataFrame,
    trials: Sequence[Trial],
    conclusion: Conclusion | None,
) -> None:
    """There is no conclusion if no layout meets the limits. Row 1's launch files have been written by now."""
    plan, rows = workload.plan, summary.to_dict("records")
    layouts = Layouts(view, ranking, rows, plan.candidates, plan.space.baseline, partial(_predicted, view))
    part = search_part(
        layouts,
        conclusion,
        cost=plan.cost if isinstance(plan, TrainingPlan) else None,
        trials=trials,
        notes=deployment.notes,
        files=listings(_files_to_copy(deployment, folder)) if conclusion else [],
        opens_files=bool(deployment.own_job or deployment.own_trainers),
    )
    write_atomically(folder.page_part, part)
    write_page(folder, view.title)


def write_comparison_page(
    folder: ResultsFolder, view: View, rows: Sequence[Cells], chosen: int, max_days: float, conclusion: Conclusion
) -> None:
    """`rows` are those of scaling.csv, which has been written, and `chosen` is the index of the recommended one."""
    part = comparison_part(view, rows, chosen, max_days, conclusion, comparison_stamp(folder))
    write_atomically(folder.comparison_part, part)
    write_page(folder, view.title, has_just_compared=True)


def rewrite_page(folder: ResultsFolder, title: str) -> None:
    """Drops what is no longer current, after a search's results were moved away or scaling.csv was replaced."""
    write_page(folder, title)


def _predicted(view: View, layout: Layout, estimate: Estimate) -> Cells:
    if isinstance(view, TrainingView):
        return view.speed_cells(estimate.step_time)
    cells = view.predicted_cells(layout, estimate)
    return view.layout_cells(layout) | {column.removeprefix("Predicted "): cell for column, cell in cells.items()}


def _files_to_copy(deployment: Deployment, folder: ResultsFolder) -> list[Path]:
    """Returns the diff of the user's own job, or else the launch files of their trainer, or else of every trainer."""
    if folder.launch not in folder.of_winner:  # a serving search owns only its scripts there
        return [path for path in folder.of_winner if path.parent == folder.launch]
    if deployment.own_job and (diff := folder.launch / DIFF_FILE).exists():
        return [diff]
    trainers = deployment.own_trainers[:1] or deployment.exported
    return [
        path
        for trainer in trainers
        for path in sorted(folder.launch.iterdir(), key=lambda path: (path.suffix != ".sh", path.name))
        if (path.stem == trainer.key or path.name in trainer.other_files) and not folder.owner_of(path)
    ]
