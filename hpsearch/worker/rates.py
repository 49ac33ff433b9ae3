"""Times an operation on all ranks at once. It imports only torch, so that the doctor's probe can use it."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

_SECONDS_EACH = 0.25


def fastest_seconds(operation: Callable[[], object], device: torch.device) -> float:
    """Returns the slowest rank's time, in the best of a few tries, since a disturbance can only slow it."""

    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            operation()
        torch.zeros((), device=device).item()  # waits for the device
        seconds = torch.tensor(time.perf_counter() - start, device=device)
        dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
        return seconds.item() / repeats

    timed(1)
    repeats = max(1, round(_SECONDS_EACH / 5 / timed(3)))
    return min(timed(repeats) for _ in range(5))


def bus_gb_per_s(tensor: torch.Tensor, group: "dist.ProcessGroup | None" = None) -> float:
    """Returns the bus bandwidth of an all-reduce, as nccl-tests reports it. Every byte goes twice round the ring."""
    ranks = dist.get_world_size(group)
    seconds = fastest_seconds(partial(dist.all_reduce, tensor, group=group), tensor.device)
    return tensor.nbytes * 2 * (ranks - 1) / ranks / seconds / 1e9
