"""Looks at the computer that runs hpsearch, without torch."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from hpsearch.backends.registry import BACKENDS
from hpsearch.config.nvml import Gpu, visible_gpus
from hpsearch.core.files import tail
from hpsearch.core.hardware import Machine
from hpsearch.core.units import GIB

_TPU_V3 = ("0x1ae0", "0x0027", "0x004f")  # its PCI identity


def detect_machine() -> Machine:
    nvidia = visible_gpus()
    gpus = nvidia.gpus or _tpu_cores()
    return Machine(
        gpu_names=tuple(gpu.name for gpu in gpus),
        gpu_memory_bytes=min((gpu.memory_bytes for gpu in gpus if gpu.name == gpus[0].name), default=0),
        cpu_name=_cpu_name(),
        cores=_cores(),
        host_memory_bytes=min(psutil.virtual_memory().total, *_cgroup_limit("memory.max")[:1], 2**63),
        backends=installed_backends(),
        gpu_driver=nvidia.driver,
        gpu_problem=nvidia.problem,
    )


def installed_backends() -> frozenset[str]:
    return frozenset(backend.name for backend in BACKENDS.values() if backend.is_remote and backend.is_installed())


def _tpu_cores() -> list[Gpu]:
    def ids(chip: Path) -> tuple[str, ...]:
        return tuple(tail(chip / name).strip() for name in ("vendor", "device", "subsystem_device"))

    chips = [chip for chip in Path("/sys/bus/pci/devices").glob("*") if ids(chip) == _TPU_V3]
    return [Gpu("TPU v3", 16 * GIB)] * 2 * len(chips)


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _cgroup_limit("cpu.max"):
        case [quota, period]:
            return max(1, min(cores, quota // period))
    return cores


def _cgroup_limit(name: str) -> list[int]:
    """Reads a container's cgroup limit. The list is empty if there is no limit."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
