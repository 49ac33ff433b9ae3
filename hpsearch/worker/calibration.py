"""Measures this machine's rates: `python -m hpsearch.worker.calibration FOLDER`, once for each device."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from hpsearch.core.protocol import SPEC_FILE, CalibrationSpec, Rates, read_message, report_file, write_message
from hpsearch.worker.devices import DTYPES, Cpu, Cuda
from hpsearch.worker.group import join_group, slowest

_SECONDS_EACH = 0.25
# Large enough to reach the full rate: a matrix's side, and a tensor's elements.
_SIZES = {"cuda": (8192, 2**27), "cpu": (512, 2**22)}


def measure(spec: CalibrationSpec) -> Rates:
    """All ranks work at once, as they will in a trial, since they may share memory, power and links."""
    host, (side, elements) = join_group(spec.device), _SIZES[spec.device]
    ranks, dtype = dist.get_world_size(), DTYPES[spec.precision]
    matrix = torch.randn(side, side, dtype=dtype, device=host.device)
    left, right, tiny = (torch.zeros(size, dtype=dtype, device=host.device) for size in (elements, elements, 8))

    matmul = _seconds(partial(torch.mm, matrix, matrix), host)
    streaming = _seconds(partial(left.add_, right), host)
    rates = Rates(tflops=2 * side**3 / matmul / 1e12, memory_gb_per_s=3 * left.nbytes / streaming / 1e9)
    if ranks == 1:
        return rates
    # An all-reduce goes twice round the ring.
    hop = _seconds(partial(dist.all_reduce, tiny), host) / (2 * (ranks - 1))
    bandwidth = left.nbytes * 2 * (ranks - 1) / ranks / _seconds(partial(dist.all_reduce, left), host)
    return Rates(rates.tflops, rates.memory_gb_per_s, link_gb_per_s=bandwidth / 1e9, link_latency_us=hop * 1e6)


def _seconds(operation: Callable[[], object], host: Cpu | Cuda) -> float:
    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            operation()
        host.synchronize()
        return slowest(time.perf_counter() - start, host) / repeats

    timed(1)
    repeats = max(1, round(_SECONDS_EACH / 5 / timed(3)))
    return min(timed(repeats) for _ in range(5))  # a disturbance can only slow it


def main(arguments: list[str]) -> int:
    folder = Path(arguments[0])
    rates = measure(read_message(folder / SPEC_FILE, CalibrationSpec))
    write_message(report_file(folder, dist.get_rank()), rates)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
