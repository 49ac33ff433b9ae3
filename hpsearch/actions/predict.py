"""action=predict: adds the predicted time and memory to each row of a CSV of layouts."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hpsearch.actions.predict_serving import ServingPrediction, predict_serving
from hpsearch.config.layouts import LAYOUT_COLUMNS, REQUIRED_COLUMNS, Case, read_case
from hpsearch.config.observations import read_observations
from hpsearch.config.row_model import SHAPE_COLUMNS
from hpsearch.config.serving_rows import SERVING_COLUMNS
from hpsearch.config.settings import Settings
from hpsearch.config.spreadsheet import Row, read_sheet
from hpsearch.config.traits import with_traits
from hpsearch.core.errors import InputError
from hpsearch.core.estimate import Estimate
from hpsearch.core.observed import Observed, Posterior
from hpsearch.core.trial import Status
from hpsearch.core.units import GIB, counted, readable
from hpsearch.cost.memory import reserved_bytes
from hpsearch.cost.model import CostModel
from hpsearch.plan.rules import refusal
from hpsearch.report.csvfile import write_rows
from hpsearch.report.terminal import say, with_progress
from hpsearch.search.learning import posteriors


class Prediction(NamedTuple):
    """Its fields are the columns that are added to the file."""

    predicted_step_time_s: float | None = None
    predicted_peak_memory_gib: float | None = None
    predicted_status: Status = Status.INVALID
    predicted_reason: str = ""
    predicted_allocated_gib: float | None = None
    predicted_reserved_gib: float | None = None
    predicted_profile: str = ""
    predicted_layout: str = ""  # including the values that were assumed for the row's empty cells
    predicted_step_time_low_s: float | None = None  # of an 80% interval
    predicted_step_time_high_s: float | None = None
    predicted_fit_probability: float | None = None


def run(settings: Settings, typed_keys: Collection[str]) -> None:
    layouts, output, observations = settings.layouts, settings.output, settings.observations
    if unused := [key for key in typed_keys if re.match(r"hardware|engine(?!\.traits)|search_config", key)]:
        raise InputError(f"{unused[0]} is not allowed with action=predict, which takes everything from each row.")
    if layouts is None or output is None:
        raise InputError("action=predict needs layouts=IN.csv and output=OUT.csv.")
    sheet = read_sheet(layouts, lambda names: SERVING_COLUMNS if "input_len" in names else REQUIRED_COLUMNS)
    columns = set(sheet.names)
    is_serving = "input_len" in columns
    if "hf_config" not in columns and (missing := [column for column in SHAPE_COLUMNS if column not in columns]):
        raise InputError(f"{layouts} lacks these columns: {', '.join(missing)}. Or give it the column hf_config.")
    if is_serving and (observations or settings.engine.traits):
        raise InputError(f"observations and engine.traits are for training rows, and {layouts} has serving rows.")
    if os.path.realpath(output) == os.path.realpath(layouts):
        raise InputError(f"output={output} is not allowed: it is the layouts file itself.")
    if observations and os.path.realpath(output) == os.path.realpath(observations):
        raise InputError(f"output={output} is not allowed: it is the file of observations.")
    notes: list[str] = []
    observed = read_observations(observations.expanduser(), notes) if observations else []
    added = (ServingPrediction if is_serving else Prediction)._fields
    if is_serving:
        predictions = [one._asdict() for one in predict_serving(sheet.rows, layouts.parent)]
    else:
        predictions = [
            one._asdict() for one in predict_all(sheet.rows, layouts.parent, observed, settings.engine.traits)
        ]

    width = len(sheet.header)
    kept = [index for index, name in enumerate(sheet.names) if name not in added]
    rows = []
    for row, prediction in zip(sheet.rows, predictions, strict=True):
        cells = row.cells + [""] * (width - len(row.cells))
        stray = " ".join(cells[width:]).strip()  # they have no column, but must not be lost
        prediction["predicted_reason"] += f": {stray}" * bool(stray)
        rows.append([*(cells[index] for index in kept), *prediction.values()])
    try:
        write_rows(output, [*(sheet.header[index] for index in kept), *added], rows)
    except OSError as error:
        raise InputError(f"Cannot write output={output}: {error.strerror}.") from None

    for note in notes:
        say(note)
    if absent := [column for column in LAYOUT_COLUMNS if column not in columns and not is_serving]:
        say(f"The file has no {', '.join(absent)} column, so each row has its trainer's usual value.")
    tally = Counter(prediction["predicted_status"] for prediction in predictions)
    counts = ", ".join(f"{tally[status]:,} {status}" for status in (Status.OK, Status.OOM, Status.INVALID))
    say(f"Predicted {counted(len(rows), 'row')}: {counts}. Nothing was run. Wrote {output}")


def predict_all(
    rows: Sequence[Row], folder: Path, observed: Sequence[Observed] = (), traits: Mapping[str, object] | None = None
) -> list[Prediction]:
    """Rows with the same trainer and kind of card are predicted together, since they share what is learnt."""
    predictions, groups = dict[int, Prediction](), defaultdict[object, dict[int, Case]](dict)
    stated = cache(lambda profile: with_traits(profile, traits or {}))
    for at, row in enumerate(with_progress(rows, "Reading the rows")):
        try:
            case = read_case(row, folder)
        except InputError as error:
            predictions[at] = Prediction(predicted_reason=str(error))
            continue
        case = replace(case, profile=stated(case.profile))
        if reason := refusal(case.job, case.profile, case.layout):
            predictions[at] = Prediction(predicted_reason=reason, predicted_profile=case.profile.name)
        else:
            groups[case.profile, case.job.hardware.device.fitted][at] = case
    for cases in with_progress(list(groups.values()), "Predicting"):
        costs = [(CostModel(case.job, case.profile), case.layout) for case in cases.values()]
        usable = [run for run in observed if not refusal(run.job, costs[0][0].profile, run.layout)]
        for (at, case), (cost, _), posterior in zip(cases.items(), costs, posteriors(costs, usable), strict=True):
            predictions[at] = _prediction(case, cost.estimate(case.layout), posterior)
    return [predictions[at] for at in range(len(rows))]


def _prediction(case: Case, estimate: Estimate, posterior: Posterior) -> Prediction:
    """A row is `oom` only if the device cannot hold it: there is no headroom here."""
    memory, capacity = estimate.memory, case.job.hardware.device.memory_bytes
    fits, learnt = (
        posterior.peak_bytes <= capacity,
        (posterior.peak_bytes - memory.context) / (memory.total - memory.context),
    )
    return Prediction(
        predicted_step_time_s=posterior.seconds,
        predicted_peak_memory_gib=posterior.peak_bytes / GIB,
        predicted_status=Status.OK if fits else Status.OOM,
        predicted_reason=case.caveat
        if fits
        else f"stage {estimate.fullest_stage} needs {readable(posterior.peak_bytes)} of {readable(capacity)}",
        predicted_allocated_gib=learnt * memory.allocated / GIB,
        predicted_reserved_gib=learnt * reserved_bytes(case.job, case.profile, memory) / GIB,
        predicted_profile=case.profile.name,
        predicted_layout=case.layout.name,
        predicted_step_time_low_s=posterior.low,
        predicted_step_time_high_s=posterior.high,
        predicted_fit_probability=round(posterior.fit_chance, 3),
    )
