"""One rank of one trial: `python -m hpsearch.worker.trial FOLDER` reads the spec there and leaves its report."""

import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from hpsearch.core.layout import Layout
from hpsearch.core.protocol import (
    HEARTBEAT_FILE,
    SPEC_FILE,
    RankReport,
    TrialSpec,
    read_message,
    report_file,
    write_message,
)
from hpsearch.core.timing import Step, time_steps
from hpsearch.core.trial import Status
from hpsearch.worker.failures import describe
from hpsearch.worker.group import join_group, slowest, stand_in_for
from hpsearch.worker.memory import counting_tensors
from hpsearch.worker.training import Training

_HEARTBEAT_SECONDS = 0.5


def measure(spec: TrialSpec, on_progress: Callable[[], None]) -> RankReport:
    host = join_group(spec.device)
    training = Training(spec, host.device, on_progress)
    numbers = itertools.count()

    def run_step() -> Step:
        number = next(numbers)
        host.synchronize()
        start = time.perf_counter()
        _, norm = training.step(number)
        host.synchronize()
        step = Step(slowest(time.perf_counter() - start, host), applied=bool(norm.isfinite()))
        print(f"step {number}: {step.seconds:.4f} s, gradient norm {norm.item():.4g}", flush=True)
        return step

    host.limit_memory(spec.memory_bytes)
    with host.watching_memory():
        training.materialize()
        first = run_step()
    with host.watching_sensors():
        steps = time_steps(run_step, spec.budget, [first])
    allocated, held = host.peak_memory()
    return RankReport(
        status=Status.OK,
        layout=training.observed_layout(),
        steps=tuple(steps),
        allocated_bytes=allocated,
        device_bytes=held,
        gpu=host.readings(),
    )


def trace(spec: TrialSpec, stage: int, on_progress: Callable[[], None]) -> RankReport:
    layout = spec.layout
    stand_in_for(stage, layout)
    micro_batches = min(layout.micro_batches(spec.global_batch_size), _micro_batches_to_peak(layout, stage))
    short = replace(spec, global_batch_size=micro_batches * layout.mbs * layout.dp)
    training = Training(short, torch.device("cpu"), on_progress)
    with counting_tensors(fake=True) as tally:
        training.materialize()
        training.step(0)
    return RankReport(status=Status.OK, layout=training.observed_layout(), allocated_bytes=tally.peak)


def _micro_batches_to_peak(layout: Layout, stage: int) -> int:
    """Memory peaks once the pipeline is full and every chunk holds gradients from an earlier micro-batch."""
    return 3 * layout.pp if layout.vp > 1 else layout.pp - stage + 1


def _heartbeat(path: Path) -> Callable[[], None]:
    last = 0.0

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > _HEARTBEAT_SECONDS:
            last = time.monotonic()
            path.touch()

    return beat


def main(arguments: list[str]) -> int:
    folder = Path(arguments[0])
    beat = _heartbeat(folder / HEARTBEAT_FILE)
    try:
        spec = read_message(folder / SPEC_FILE, TrialSpec)
        report = measure(spec, beat) if spec.trace_stage is None else trace(spec, spec.trace_stage, beat)
    except Exception as error:
        status, message = describe(error)
        report = RankReport(status=status, message=message, finished_at=time.time())
        traceback.print_exc()
    write_message(report_file(folder, int(os.environ["RANK"])), report)
    return 0 if report.status is Status.OK else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
