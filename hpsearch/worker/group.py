"""Joins a rank to its process group, and makes the ranks agree on measurements."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from hpsearch.core.hardware import DeviceKind
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import RENDEZVOUS_VARIABLE
from hpsearch.core.timing import Step
from hpsearch.worker.devices import Cpu, Cuda, open_device

_TIMEOUT = timedelta(days=1)  # the launcher's watchdog, not the back end, decides that a trial hangs


def join_group(kind: DeviceKind, host_tensors_too: bool = False) -> Cpu | Cuda:
    host = open_device(kind)
    dist.init_process_group(
        f"cuda:{host.backend},cpu:gloo" if host_tensors_too and kind == "cuda" else host.backend,
        init_method=os.environ.get(RENDEZVOUS_VARIABLE, "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_TIMEOUT,
    )
    slowest(0.0, host)  # back ends connect, and allocate, on first use
    return host


def stand_in_for(stage: int, layout: Layout) -> None:
    """Makes this process the first rank of a stage, in a fake process group whose collectives only copy."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # private, so only where it is needed

    rank = stage * layout.world_size // layout.pp
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.world_size)


def slowest(seconds: float, host: Cpu | Cuda) -> float:
    """Returns the largest value that any rank gives. It also acts as a barrier."""
    value = torch.tensor(seconds, dtype=torch.float64, device=host.device)
    dist.all_reduce(value, op=dist.ReduceOp.MAX)
    return value.item()


def agreed_step(seconds: float, applied: bool, losses: Sequence[float], host: Cpu | Cuda) -> Step:
    """Gives all ranks the same step, so that they stop together: the slowest time, mean loss and highest memory."""
    seconds, memory = slowest(seconds, host), host.peak_so_far()
    sums = torch.tensor([sum(losses), len(losses)], dtype=torch.float64, device=host.device)
    dist.all_reduce(sums)  # a sum keeps any rank's NaN, which a maximum may not
    total, count = sums.tolist()
    fullest = None if memory is None else slowest(memory, host)
    return Step(seconds, applied, loss=total / count if count else None, memory_bytes=fullest)
