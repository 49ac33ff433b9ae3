"""The cost model's estimate of a layout's step time and memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Time(NamedTuple):
    """The seconds of one optimizer step on the slowest stage. Communication counts only where it is not overlapped."""

    matmul: float = 0.0
    attention: float = 0.0
    pointwise: float = 0.0
    recompute: float = 0.0
    host: float = 0.0  # the GPU is idle while the CPU launches kernels
    tp_traffic: float = 0.0
    cp_traffic: float = 0.0
    ep_traffic: float = 0.0
    pp_traffic: float = 0.0
    dp_traffic: float = 0.0
    bubble: float = 0.0
    optimizer: float = 0.0


def weighted_sum(terms: Iterable[tuple[float, Time]]) -> Time:
    return Time(*map(sum, zip(*([weight * part for part in time] for weight, time in terms), strict=True)))


class Memory(NamedTuple):
    """The bytes on one GPU at its peak."""

    weights: float = 0.0
    gradients: float = 0.0
    optimizer: float = 0.0
    activations: float = 0.0
    logits: float = 0.0
    buffers: float = 0.0  # for communication, and the scratch space of single operations
    slack: float = 0.0  # fragmentation, which the allocator can neither use nor release
    context: float = 0.0  # memory outside the allocator, such as the CUDA context

    @property
    def allocated(self) -> float:
        return self.total - self.slack - self.context

    @property
    def total(self) -> float:
        """All the memory that the GPU needs."""
        return sum(self)


@dataclass(frozen=True)
class Estimate:
    time: Time
    memory: Memory  # on the stage that needs the most
    fullest_stage: int

    @property
    def step_time(self) -> float:
        return sum(self.time)

    def seconds_of_trial(self, steps: int) -> float:
        """How long a trial of `steps` steps takes, without its start-up."""
        return steps * self.step_time
