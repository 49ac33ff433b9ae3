"""A trial and how it ended."""

import statistics
from dataclasses import dataclass
from enum import StrEnum

from hpsearch.core.layout import Layout
from hpsearch.core.traffic import Answer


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
    DIVERGED = "diverged"
    MEMORY_GROWTH = "memory_growth"

    @property
    def is_too_large(self) -> bool:
        return self in (Status.OOM, Status.NO_HEADROOM)

    @property
    def may_be_a_mishap(self) -> bool:
        """Whether the failure may be transient, so that the same trial could succeed next time."""
        return self in (Status.ERROR, Status.TIMEOUT, Status.HOST_OOM)


class Fault(StrEnum):
    """Where the cause of a crash or a hang lies."""

    LAYOUT = "layout"  # or the job or the set-up: the same trial would fail in the same way again
    CLUSTER = "cluster"  # the network, a node, a GPU or a file system
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class GpuReadings:
    """NVML's readings while the GPUs were timed. A reading that the GPU does not support is None."""

    name: str
    utilization_percent: float | None
    power_watts: float | None
    temperature_celsius: float | None


@dataclass(frozen=True)
class PieceTimes:
    """One rank's seconds for each piece of a model, forward and backward, without communication."""

    embedding: float
    layer: float
    checkpointed_layer: float
    head: float
    handling_per_parameter: float  # casting a weight for use and copying its gradient out
    update_per_parameter: float
    other_layers: tuple[tuple[float, float], ...] = ()  # (plain, checkpointed) for each further kind of layer


@dataclass(frozen=True)
class Order:
    """A trial to run, and the shortcuts that it may take."""

    layout: Layout
    may_shorten: bool = False
    prune_above: float | None = None  # seconds per step
    min_steps: int = 0
    is_long: bool = False  # it runs every step that its limits allow


@dataclass(frozen=True)
class Outcome:
    """What a trial observed. None of it comes from the cost model."""

    status: Status
    message: str = ""
    step_times: tuple[float, ...] = ()  # after warm-up; a trace has none
    allocated_bytes: int | None = None  # peak of live tensors on the fullest rank
    device_bytes: int | None = None  # peak total memory of the fullest GPU; a trace cannot measure it
    gpu: GpuReadings | None = None
    extrapolated: bool = False  # the step times were extrapolated from shortened steps
    pieces: PieceTimes | None = None  # set by a single-GPU profile
    first_token_times: tuple[float, ...] = ()  # set for inference, where a step generates one batch
    time_limit: float | None = None  # the limit in seconds, if the trial timed out
    wall_seconds: float = 0.0
    devices: int = 0  # the number of devices that were busy for wall_seconds
    attempts: int = 1  # the number of launches, since a launch that fails through a cluster fault is retried at once
    # Trials that the first release stored have none of the fields below.
    fault: Fault | None = None
    steps_run: int = 0  # warm-up included
    steps_needed: int = 0  # the steps that a shorter run would have needed to show the same step time
    is_long: bool = False
    losses: tuple[float, ...] = ()  # starting at the first step
    memory_by_step: tuple[float, ...] = ()  # bytes
    answers: tuple[Answer, ...] = ()  # set under traffic, where the single step time is their mean latency

    @property
    def step_time(self) -> float | None:
        """The mean step time. Trials from the first release include warm-up steps, so they use the median."""
        if not self.step_times:
            return None
        return statistics.fmean(self.step_times) if self.steps_run else statistics.median(self.step_times)


@dataclass(frozen=True)
class Trial:
    layout: Layout
    outcome: Outcome
