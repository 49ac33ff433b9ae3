"""All that differs between a GPU and a CPU core: back end, synchronisation, memory and sensors."""

import os
import resource
import statistics
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import pynvml
import torch

from hpsearch.core.hardware import DeviceKind
from hpsearch.core.protocol import NO_GPU
from hpsearch.core.trial import GpuReadings
from hpsearch.worker.memory import counting_tensors

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SAMPLE_SECONDS = 0.1
_HEAP_SLACK = 1.35  # malloc holds up to a third more than the tensors in it
_INTERPRETER_BYTES = 2**28  # what Python and late threads may allocate after a CPU rank is capped


class Cpu:
    backend = "gloo"

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._peak = 0
        torch.set_num_threads(1)  # a rank is one core

    def synchronize(self) -> None:
        """CPU operations are done when they return."""

    def limit_memory(self, limit: int) -> None:
        """Makes an oversized layout fail in its own allocator, not in the kernel's out-of-memory killer."""
        used = getattr(psutil.Process().memory_info(), "data", None)  # Linux only
        if used is not None:
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            soft = used + int(limit * _HEAP_SLACK) + _INTERPRETER_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        """Counts tensor memory, in eager mode. This is slow, so it must never cover a timed step."""
        with torch.compiler.set_stance("force_eager"), counting_tensors(fake=False) as tally:
            yield
        self._peak = tally.peak

    def peak_memory(self) -> tuple[int, int]:
        """Returns the peak bytes in live tensors, and the peak that the device held."""
        return self._peak, self._peak

    def peak_so_far(self) -> float | None:
        """Returns None, since counting tensors would slow every step, and the process's size mostly reflects malloc."""
        return None

    @contextmanager
    def watching_sensors(self) -> Iterator[None]:
        yield

    def readings(self) -> GpuReadings | None:
        return None


class Cuda:
    backend = "nccl"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"{NO_GPU}: it is version {torch.__version__}, under {sys.executable}")
        self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(self.device)
        self._samples: dict[str, list[float]] = {"utilization": [], "power": [], "temperature": []}

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def limit_memory(self, limit: int) -> None:
        _, total = torch.cuda.mem_get_info()
        if limit < total:
            torch.cuda.set_per_process_memory_fraction(max(limit - self._outside_allocator(), 0) / total)

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        yield  # the allocator always keeps its peaks

    def peak_memory(self) -> tuple[int, int]:
        """The allocator frees its cache when it must, so only the gaps inside its blocks count as overhead."""
        stats = torch.cuda.memory_stats()
        allocated, gaps, reserved = (
            stats[f"{kind}_bytes.all.peak"] for kind in ("allocated", "inactive_split", "reserved")
        )
        return allocated, min(allocated + gaps, reserved) + self._outside_allocator()

    def peak_so_far(self) -> float | None:
        """Returns the peak bytes in live tensors. Reading this counter of the allocator does not touch the device."""
        return torch.cuda.max_memory_allocated()

    def _outside_allocator(self) -> int:
        """Returns the bytes that torch's allocator does not manage: the CUDA context and NCCL's buffers."""
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    @contextmanager
    def watching_sensors(self) -> Iterator[None]:
        # By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        uuid = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"
        stop = threading.Event()
        sampler = threading.Thread(target=sample_sensors, args=(uuid, self._samples, stop), daemon=True)
        sampler.start()
        try:
            yield
        finally:
            stop.set()
            sampler.join()

    def readings(self) -> GpuReadings | None:
        def summary(sensor: str, combine: Callable[[list[float]], float]) -> float | None:
            return combine(self._samples[sensor]) if self._samples[sensor] else None

        return GpuReadings(
            name=torch.cuda.get_device_name(self.device),
            utilization_percent=summary("utilization", statistics.fmean),
            power_watts=summary("power", statistics.fmean),
            temperature_celsius=summary("temperature", max),
        )


def sample_sensors(uuid: str, samples: dict[str, list[float]], stop: threading.Event) -> None:
    """Appends NVML's readings until told to stop. A missing sensor or driver never fails a trial."""
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return
    sensors: dict[str, Callable[[], float]] = {
        "utilization": lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "power": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "temperature": lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    }
    while True:
        for sensor, read in sensors.items():
            with suppress(pynvml.NVMLError):
                samples[sensor].append(read())
        if stop.wait(_SAMPLE_SECONDS):
            return


def open_device(kind: DeviceKind) -> Cpu | Cuda:
    return Cuda() if kind == "cuda" else Cpu()
