"""What a rank of any engine tells the controller: that it is alive, and how it ended."""

import os
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from hpsearch.core.failures import Cause, Failure, cause_in, classify
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import HEARTBEAT_FILE, SPEC_FILE, RankReport, read_message, report_file, write_message
from hpsearch.core.timing import Step
from hpsearch.core.trial import Status

if TYPE_CHECKING:  # inspecting a model imports this file, and must not need the private parts of torch
    from hpsearch.worker.devices import Cpu, Cuda

_AT_STEP = "at step"
_LONGEST_MESSAGE = 500
_HEARTBEAT_SECONDS = 0.5

Spec = TypeVar("Spec")


def report_on(task: Callable[[Spec, Path, Callable[[], None]], RankReport], kind: type[Spec], folder: Path) -> int:
    """Runs the task on the folder's spec, leaves a report however that ends, and returns the exit code."""
    try:
        report = task(read_message(folder / SPEC_FILE, kind), folder, _heartbeat(folder / HEARTBEAT_FILE))
    except Exception as error:
        status, message = describe(error)
        report = RankReport(status=status, message=message, cause=_failure(error).cause, finished_at=time.time())
        traceback.print_exc()
    write_message(report_file(folder, int(os.environ["RANK"])), report)
    return 0 if report.status is Status.OK else 1


def timed_report(host: "Cpu | Cuda", layout: Layout, steps: Sequence[Step]) -> RankReport:
    """Returns the report of a rank that has timed its steps, with the device's peak memory and sensor readings."""
    allocated, held = host.peak_memory()
    return RankReport(
        status=Status.OK,
        layout=layout,
        steps=tuple(steps),
        allocated_bytes=allocated,
        device_bytes=held,
        gpu=host.readings(),
    )


def describe(error: BaseException) -> tuple[Status, str]:
    """Returns an error's status and message. Pipeline stages wrap exceptions, so the innermost cause is quoted."""
    failure, notes = _failure(error), getattr(error, "__notes__", ())
    when = "".join(f" ({note})" for note in notes if note.startswith(_AT_STEP))
    while error.__cause__ is not None:
        error = error.__cause__
    message = f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_MESSAGE]
    # The cause is later in the text, or in an earlier error.
    if (cause_in(message) or Cause.CRASH) is not failure.cause:
        message = failure.words
    return failure.cause.status(on_cpu=not torch.cuda.is_initialized()), message + when


def note_step(error: BaseException, steps_done: int) -> None:
    """Adds the step number to an error. An OOM after good steps has different causes from one in the first step."""
    if steps_done:
        error.add_note(f"{_AT_STEP} {steps_done + 1}")


def _failure(error: BaseException) -> Failure:
    whole = "".join(traceback.format_exception(error))
    return classify(whole) or Failure(Cause.CRASH, "".join(traceback.format_exception_only(error))[:_LONGEST_MESSAGE])


def _heartbeat(path: Path) -> Callable[[], None]:
    last = 0.0

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > _HEARTBEAT_SECONDS:
            last = time.monotonic()
            path.touch()

    return beat
