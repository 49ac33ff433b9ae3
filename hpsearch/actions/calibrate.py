"""For hardware=local: replaces a device file's rates with those measured on this machine."""

from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from hpsearch.backends.launch import Launch, Launcher
from hpsearch.core.hardware import Device
from hpsearch.core.identity import fingerprint
from hpsearch.core.job import Job
from hpsearch.core.protocol import SPEC_FILE, CalibrationSpec, Rates, log_file, read_message, report_file, write_message
from hpsearch.core.request import Calibration
from hpsearch.core.units import Precision
from hpsearch.report.terminal import say, working
from hpsearch.trainers.builtin.engine import versions

_MOST_SECONDS = 180


def with_own_rates(job: Job, calibration: Calibration | None, launcher: Launcher | None) -> Job:
    """Measures the rates once, and stores them. Without a launcher, only stored rates are used."""
    if calibration is None:
        return job
    hardware, precision = job.hardware, job.precision
    device, machine = hardware.device, calibration.machine
    ranks = min(hardware.gpus_per_node, len(machine.gpu_names) or hardware.gpus_per_node)
    identity = {"devices": machine.gpu_names or machine.cpu_name, "ranks": ranks, "precision": precision}
    folder = calibration.folder / fingerprint(identity | versions())
    rates = _kept(folder)
    if rates is None and launcher is not None:
        write_message(folder / SPEC_FILE, CalibrationSpec(device=device.kind, precision=precision))
        with working("Measuring this machine's speeds"):
            launcher.run(
                Launch(
                    module="hpsearch.worker.calibration",
                    folder=folder.absolute(),
                    ranks=ranks,
                    max_seconds=_MOST_SECONDS,
                    stall_seconds=_MOST_SECONDS,
                    share_imports=device.kind == "cpu",  # a GPU has the time to import, and no second try is made
                )
            )
        rates = _kept(folder)
    if rates is None:
        why = f"could not be measured (see {log_file(folder, 0)})" if launcher else "are measured by its first search"
        say(f"This machine's rates {why}, so typical ones are used.")
        return job
    links = f", all-reduce {rates.link_gb_per_s:.3g} GB/s" if rates.link_gb_per_s else ""
    say(f"This machine's rates: matmul {rates.tflops:.3g} TFLOP/s, memory {rates.memory_gb_per_s:.3g} GB/s{links}.")
    measured = replace(hardware, device=_calibrated(device, rates, precision, calibration.fixed_keys))
    return replace(job, hardware=measured)


def _kept(folder: Path) -> Rates | None:
    try:
        return read_message(report_file(folder, 0), Rates)
    except (OSError, ValidationError):
        return None


def _calibrated(device: Device, rates: Rates, precision: Precision, fixed: frozenset[str]) -> Device:
    peak = device.peak_tflops[precision] if device.peak_is_known else rates.tflops / device.matmul_efficiency
    measured = {
        "peak_tflops": device.peak_tflops | {precision: peak},
        "matmul_efficiency": min(rates.tflops / peak, 1),
        "memory_gb_per_s": rates.memory_gb_per_s,
        "memory_efficiency": 1,
        "link_gb_per_s": rates.link_gb_per_s,
        "link_latency_us": rates.link_latency_us,
    }
    return replace(device, **{key: value for key, value in measured.items() if value and key not in fixed})  # type: ignore[arg-type]
