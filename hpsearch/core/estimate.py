"""What the cost model expects of a layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Time(NamedTuple):
    """Seconds of one optimizer step, as its slowest stage spends them. Traffic counts only where nothing hides it."""

    matmul: float = 0.0
    attention: float = 0.0
    pointwise: float = 0.0
    recompute: float = 0.0
    host: float = 0.0  # the device idles while kernels are launched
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
    """Bytes on one device at the moment when it is fullest."""

    weights: float = 0.0
    gradients: float = 0.0
    optimizer: float = 0.0
    activations: float = 0.0
    logits: float = 0.0
    buffers: float = 0.0  # for communication, and the scratch space of single operations
    slack: float = 0.0  # gaps between tensors, which the allocator can neither use nor give back
    context: float = 0.0  # outside the allocator

    @property
    def allocated(self) -> float:
        return self.total - self.slack - self.context

    @property
    def total(self) -> float:
        """What the device must hold."""
        return sum(self)


@dataclass(frozen=True)
class Estimate:
    time: Time
    memory: Memory  # of the fullest stage
    fullest_stage: int

    @property
    def step_time(self) -> float:
        return sum(self.time)
