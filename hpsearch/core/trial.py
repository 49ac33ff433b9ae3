"""A trial and how it ended."""

import statistics
from dataclasses import dataclass
from enum import StrEnum

from hpsearch.core.layout import Layout


class Source(StrEnum):
    """Where a number came from, strongest first."""

    MEASURED = "measured"
    PROFILED = "profiled"
    TRACED = "traced"
    PREDICTED = "predicted"


class Status(StrEnum):
    OK = "ok"
    INVALID = "invalid"
    OOM = "oom"
    HOST_OOM = "host_oom"
    NO_HEADROOM = "no_headroom"
    TIMEOUT = "timeout"
    PRUNED = "pruned"
    ERROR = "error"

    @property
    def is_too_large(self) -> bool:
        return self in (Status.OOM, Status.NO_HEADROOM)

    @property
    def may_be_a_mishap(self) -> bool:
        """Whether the same trial could end otherwise."""
        return self in (Status.ERROR, Status.TIMEOUT, Status.HOST_OOM)


@dataclass(frozen=True)
class GpuReadings:
    """NVML's view of the GPUs while they were timed. A reading that the card does not offer is None."""

    name: str
    utilization_percent: float | None
    power_watts: float | None
    temperature_celsius: float | None


@dataclass(frozen=True)
class PieceTimes:
    """Seconds that one rank took over each piece of a model, forward and backward, without communication."""

    embedding: float
    layer: float
    checkpointed_layer: float
    head: float
    handling_per_parameter: float  # casting a weight for use and copying its gradient out
    update_per_parameter: float
    other_layers: tuple[tuple[float, float], ...] = ()  # plain and checkpointed, for each further kind of layer


@dataclass(frozen=True)
class Order:
    """A trial to run, and the short cuts that it may take."""

    layout: Layout
    may_shorten: bool = False
    prune_above: float | None = None  # seconds a step


@dataclass(frozen=True)
class Outcome:
    """What was observed. The cost model has no part in it."""

    status: Status
    message: str = ""
    step_times: tuple[float, ...] = ()  # after warm-up; a trace has none
    allocated_bytes: int | None = None  # peak of live tensors on the fullest rank
    device_bytes: int | None = None  # peak of all that the fullest device held; a trace cannot see it
    gpu: GpuReadings | None = None
    extrapolated: bool = False  # the step times follow from shortened steps
    pieces: PieceTimes | None = None  # of a slice
    first_token_times: tuple[float, ...] = ()  # where a step is the generation of a batch
    time_limit: float | None = None  # the seconds that it ran out of
    wall_seconds: float = 0.0
    devices: int = 0  # that were busy for so long

    @property
    def step_time(self) -> float | None:
        return statistics.median(self.step_times) if self.step_times else None


@dataclass(frozen=True)
class Trial:
    layout: Layout
    outcome: Outcome
