"""Measures this machine's rates: `python -m hpsearch.worker.calibration FOLDER`, once for each device."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from hpsearch.core.protocol import SPEC_FILE, CalibrationSpec, Rates, read_message, report_file, write_message
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.group import join_group
from hpsearch.worker.rates import bus_gb_per_s, fastest_seconds

# A matrix side and a tensor size that are large enough to reach the full rate.
_SIZES = {"cuda": (8192, 2**27), "cpu": (512, 2**22)}


def measure(spec: CalibrationSpec) -> Rates:
    """All ranks work at once, as they will in a trial, since they may share memory, power and links."""
    host, (side, elements) = join_group(spec.device), _SIZES[spec.device]
    ranks, dtype = dist.get_world_size(), DTYPES[spec.precision]
    matrix = torch.randn(side, side, dtype=dtype, device=host.device)
    left, right, tiny = (torch.zeros(size, dtype=dtype, device=host.device) for size in (elements, elements, 8))

    matmul = fastest_seconds(partial(torch.mm, matrix, matrix), host.device)
    streaming = fastest_seconds(partial(left.add_, right), host.device)
    rates = Rates(tflops=2 * side**3 / matmul / 1e12, memory_gb_per_s=3 * left.nbytes / streaming / 1e9)
    if ranks == 1:
        return rates
    # An all-reduce goes twice round the ring.
    hop = fastest_seconds(partial(dist.all_reduce, tiny), host.device) / (2 * (ranks - 1))
    return Rates(rates.tflops, rates.memory_gb_per_s, link_gb_per_s=bus_gb_per_s(left), link_latency_us=hop * 1e6)


def main(arguments: list[str]) -> int:
    folder = Path(arguments[0])
    rates = measure(read_message(folder / SPEC_FILE, CalibrationSpec))
    write_message(report_file(folder, dist.get_rank()), rates)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
