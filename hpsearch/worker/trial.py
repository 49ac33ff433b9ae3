"""One rank of one trial: `python -m hpsearch.worker.trial FOLDER` reads the spec there and leaves its report."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from hpsearch.core.protocol import (
    HEARTBEAT_FILE,
    SPEC_FILE,
    RankReport,
    TrialSpec,
    read_message,
    report_file,
    write_message,
)
from hpsearch.core.trial import Status
from hpsearch.worker.failures import describe
from hpsearch.worker.group import stand_in_for
from hpsearch.worker.measuring import measure
from hpsearch.worker.memory import counting_tensors
from hpsearch.worker.slicing import measure_slice
from hpsearch.worker.training import Training

_HEARTBEAT_SECONDS = 0.5


def trace(spec: TrialSpec, stage: int, on_progress: Callable[[], None]) -> RankReport:
    layout = spec.layout
    stand_in_for(stage, layout)
    training = Training(replace(spec, compile=False), torch.device("cpu"), on_progress)
    with counting_tensors(fake=True) as tally:
        training.materialize()
        training.step(0, min(layout.micro_batches(spec.global_batch_size), layout.micro_batches_to_fill(stage)))
    return RankReport(status=Status.OK, layout=training.observed_layout(), allocated_bytes=tally.peak)


def _heartbeat(path: Path) -> Callable[[], None]:
    last = 0.0

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > _HEARTBEAT_SECONDS:
            last = time.monotonic()
            path.touch()

    return beat


def _train(spec: TrialSpec, folder: Path, on_progress: Callable[[], None]) -> RankReport:
    if spec.trace_stage is not None:
        return trace(spec, spec.trace_stage, on_progress)
    return measure_slice(spec, on_progress) if spec.task == "slice" else measure(spec, folder, on_progress)


def report_on(task: Callable[[TrialSpec, Path, Callable[[], None]], RankReport], folder: Path) -> int:
    """Leaves a report however the task ends, and returns the exit code."""
    try:
        report = task(read_message(folder / SPEC_FILE, TrialSpec), folder, _heartbeat(folder / HEARTBEAT_FILE))
    except Exception as error:
        status, message = describe(error)
        report = RankReport(status=status, message=message, finished_at=time.time())
        traceback.print_exc()
    write_message(report_file(folder, int(os.environ["RANK"])), report)
    return 0 if report.status is Status.OK else 1


def main(arguments: list[str]) -> int:
    return report_on(_train, Path(arguments[0]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
