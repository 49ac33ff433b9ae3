"""The facts that are read from the log of a user's own run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpsearch.core.failures import classify
from hpsearch.core.trial import Status

_LINES_OF_AN_ERROR = 2000


@dataclass(frozen=True, kw_only=True)
class Log:
    path: Path
    options: Mapping[str, str]  # under the trainer's own names
    world_size: int | None
    seconds: float | None  # per step
    steps: int  # the number of step times behind `seconds`
    ran_out_of_memory: bool
    allocated_bytes: float | None = None
    reserved_bytes: float | None = None
    vocab_size: int | None = None
    device: str = ""


def ends_out_of_memory(lines_after_last_step: list[str]) -> bool:
    failure = classify("\n".join(lines_after_last_step[-_LINES_OF_AN_ERROR:]))
    return failure is not None and failure.cause.status(on_cpu=False) is Status.OOM
