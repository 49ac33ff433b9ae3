"""One rank of action=doctor. It reports its software and GPU, and all-reduces with the other ranks.

A trainer's container need not hold hpsearch's dependencies, so this imports only the standard library and torch.
"""

import importlib.util
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from hpsearch.core.files import write_atomically
from hpsearch.core.probe import PROBE_FILE, ProbeReport, ProbeSpec, installed_versions, probe_report_file

_GPU_ELEMENTS, _CPU_ELEMENTS = 2**26, 2**21  # in fp32: enough to reach the full rate
_LONGEST_MESSAGE = 800  # NCCL names the cause last


def probe(spec: ProbeSpec, report: ProbeReport, save: Callable[[], None]) -> None:
    if importlib.util.find_spec("torch") is None:
        report.lack = f"{sys.executable} has no torch"
        return
    import torch
    import torch.distributed as dist

    from hpsearch.worker.rates import bus_gb_per_s

    rank, ranks, device = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.device("cpu")
    if spec.on_gpus:
        if not (torch.version.cuda or torch.version.hip):
            report.lack = f"torch sees no GPU, since {sys.executable} has the CPU-only build {torch.__version__}"
            return
        torch.cuda.init()  # if that fails, CUDA says why
        card = torch.cuda.get_device_properties(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        report.gpu_name, report.gpu_memory_bytes = card.name, card.total_memory
        save()
        if (count := torch.cuda.device_count()) < spec.ranks_per_node:
            raise RuntimeError(f"torch sees {count} of the {spec.ranks_per_node} GPUs that a node should have")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    rendezvous = os.environ.get(spec.rendezvous_variable, "env://")
    dist.init_process_group("nccl" if spec.on_gpus else "gloo", rendezvous, rank=rank, world_size=ranks)

    total = torch.tensor(rank + 1.0, device=device)
    dist.all_reduce(total)
    if total.item() != ranks * (ranks + 1) / 2:
        raise RuntimeError(f"the all-reduce of the numbers 1 to {ranks} gave {total.item():g}")
    tensor = torch.zeros(_GPU_ELEMENTS if spec.on_gpus else _CPU_ELEMENTS, device=device)
    if spec.ranks_per_node > 1:
        report.node_gb_per_s = bus_gb_per_s(tensor, dist.new_subgroups(spec.ranks_per_node)[0])
    if ranks > spec.ranks_per_node:
        report.network_gb_per_s = bus_gb_per_s(tensor)


def main(arguments: list[str]) -> int:
    folder = Path(arguments[0])
    spec = ProbeSpec(**json.loads((folder / PROBE_FILE).read_text()))
    report = ProbeReport(versions={"Python": platform.python_version(), **installed_versions(spec.packages)})

    def save() -> None:
        write_atomically(probe_report_file(folder, int(os.environ["RANK"])), json.dumps(asdict(report), indent=1))

    save()
    try:
        probe(spec, report, save)
    except Exception as error:
        traceback.print_exc()
        report.error = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE]
    report.finished_at = time.time()
    save()
    return 1 if report.error else 0
