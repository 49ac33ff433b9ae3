"""action=predict for the rows of a serving benchmark."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpsearch.config.serving_rows import read_benchmark
from hpsearch.config.spreadsheet import Row
from hpsearch.core.errors import InputError
from hpsearch.core.trial import Status
from hpsearch.core.units import in_ms
from hpsearch.report.terminal import with_progress
from hpsearch.workloads.traffic.published import Benchmark, forecasts


class ServingPrediction(NamedTuple):
    """Its fields are the columns that are added to the file."""

    predicted_ttft_ms: float | None = None
    predicted_tpot_ms: float | None = None
    predicted_output_tokens_per_s_per_gpu: float | None = None
    predicted_status: Status = Status.INVALID
    predicted_reason: str = ""


def predict_serving(rows: Sequence[Row], folder: Path) -> list[ServingPrediction]:
    predictions, runs = dict[int, ServingPrediction](), dict[int, Benchmark]()
    for at, row in enumerate(rows):
        try:
            runs[at] = read_benchmark(row, folder)
        except InputError as error:
            predictions[at] = ServingPrediction(predicted_reason=str(error))
    for at, one in zip(runs, forecasts(with_progress(list(runs.values()), "Simulating")), strict=True):
        times = in_ms(one.first_token), in_ms(one.per_token)
        predictions[at] = ServingPrediction(*times, one.tokens_per_gpu, one.status, one.reason or runs[at].caveat)
    return [predictions[at] for at in range(len(rows))]
