"""A trial and how it ended."""

import statistics
from dataclasses import dataclass
from enum import StrEnum

from hpsearch.core.layout import Layout


class Source(StrEnum):
    """Where a number came from, strongest first."""

    MEASURED = "measured"
    TRACED = "traced"
    PREDICTED = "predicted"


class Status(StrEnum):
    OK = "ok"
    INVALID = "invalid"
    OOM = "oom"
    HOST_OOM = "host_oom"
    NO_HEADROOM = "no_headroom"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class GpuReadings:
    """NVML's view of the GPUs while they were timed. A reading that the card does not offer is None."""

    name: str
    utilization_percent: float | None
    power_watts: float | None
    temperature_celsius: float | None


@dataclass(frozen=True)
class Outcome:
    """What was observed, and nothing that was modelled."""

    status: Status
    message: str = ""
    step_times: tuple[float, ...] = ()  # after warm-up; a trace has none
    allocated_bytes: int | None = None  # peak of live tensors on the fullest rank
    device_bytes: int | None = None  # peak of all that the fullest device held; a trace cannot see it
    gpu: GpuReadings | None = None
    wall_seconds: float = 0.0

    @property
    def step_time(self) -> float | None:
        return statistics.median(self.step_times) if self.step_times else None


@dataclass(frozen=True)
class Trial:
    layout: Layout
    outcome: Outcome
