"""The built-in engine: transformers models under PyTorch's own parallelism, run by hpsearch.worker."""

import importlib.metadata
import re
import shutil
import signal
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpsearch.core.errors import InputError
from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import SPEC_FILE, RankReport, TrialSpec, log_file, read_message, report_file, write_message
from hpsearch.core.request import TrialSettings
from hpsearch.core.timing import FEWEST_TIMED_STEPS, Budget, is_behind, settled
from hpsearch.core.trial import GpuReadings, Order, Outcome, Source, Status
from hpsearch.launchers.launch import Ending, Launch, Launcher

NAME = "torch"
_REVISION = 1  # raise it when a change to the worker makes stored timings or memory incomparable
_FEWEST_MINUTES = 20
_STEPS_IN_AUTO_LIMIT = 15
_FEWEST_IN_A_SHORT_STEP = 8
_FORKED_CUDA = re.compile("re-initialize CUDA|initialization error")
_TIMING_SHARE = 0.7  # of a trial's time limit; the rest is for starting up


def versions() -> dict[str, str]:
    try:
        return {"worker": str(_REVISION)} | {
            name: importlib.metadata.version(name) for name in ("torch", "transformers")
        }
    except importlib.metadata.PackageNotFoundError as error:
        raise InputError(f"Trials need {error.name}, which is not installed. Run: pip install -e .") from None


def identity(settings: TrialSettings) -> dict[str, Any]:
    return {"name": NAME, "compile": settings.compile, "versions": versions()}


@dataclass
class TorchEngine:
    job: Job
    source: Source
    settings: TrialSettings
    launcher: Launcher
    cache: Path | None = None  # for compiled kernels
    profile: bool = False
    _share_imports: bool = True

    def run(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        """A slice has no estimate."""
        outcome = self._attempt(order, estimate, folder)
        if self._share_imports and _FORKED_CUDA.search(outcome.message):
            self._share_imports = False  # some library here starts CUDA on import, so ranks must import for themselves
            outcome = self._attempt(order, estimate, folder)
        return outcome

    def _attempt(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        layout, device, settings = order.layout, self.job.hardware.device, self.settings
        measuring, tracing = self.source is Source.MEASURED, self.source is Source.TRACED
        max_seconds = max(_FEWEST_MINUTES * 60, _STEPS_IN_AUTO_LIMIT * estimate.step_time if estimate else 0)
        if settings.max_minutes is not None:
            max_seconds = settings.max_minutes * 60
        spec = TrialSpec(
            model=self.job.model,
            global_batch_size=self.job.global_batch_size,
            precision=self.job.precision,
            layout=layout,
            device=device.kind,
            memory_bytes=int(device.memory_bytes),
            budget=Budget(settings.max_steps, max_seconds * _TIMING_SHARE, settings.tolerance, order.prune_above),
            task="slice" if self.source is Source.PROFILED else "profile" if self.profile else "time",
            repeats_kv_heads=not self.job.has_flash_kernel,
            compile=settings.compile,
            shortened_to=_shortened(layout, self.job.global_batch_size) if order.may_shorten else None,
            trace_stage=estimate.fullest_stage if tracing and estimate else None,
        )
        shutil.rmtree(folder, ignore_errors=True)  # an interrupted attempt's reports must not pass for this one's
        write_message(folder / SPEC_FILE, spec)
        environment = {"CUDA_VISIBLE_DEVICES": ""} if tracing or device.kind == "cpu" else {}
        if self.cache:
            environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache.absolute())
        launch = Launch(
            module="hpsearch.worker.trial",
            folder=folder.absolute(),
            ranks=layout.world_size if measuring else 1,
            max_seconds=max_seconds,
            stall_seconds=settings.stall_seconds,
            share_imports=self._share_imports,
            environment=environment,
        )
        ending = self.launcher.run(launch)
        outcome = read_outcome(spec, launch, ending)
        return replace(outcome, wall_seconds=ending.seconds, devices=0 if tracing else launch.ranks)


def _shortened(layout: Layout, global_batch_size: int) -> tuple[int, int] | None:
    """Two short steps to time in place of a long one, where that saves two thirds of its time or more."""
    few = max(layout.micro_batches_to_fill(), _FEWEST_IN_A_SHORT_STEP)
    return (few, 3 * few) if layout.micro_batches(global_batch_size) >= 12 * few else None


def read_outcome(spec: TrialSpec, launch: Launch, ending: Ending) -> Outcome:
    """Every rank must report success, on the layout that was asked for. Anything less is a failure."""
    found = [_read_report(launch.folder, rank) for rank in range(launch.ranks)]
    if failure := _failure(found, launch, ending):
        return failure
    reports = [report for report in found if report]
    for report in reports:
        if report.layout != spec.layout:
            ran = f"{report.layout.name} with stages {report.layout.stage_layers}" if report.layout else "nothing"
            return Outcome(Status.ERROR, f"asked for {spec.layout.name}, but it ran {ran}")
    allocated = max(report.allocated_bytes or 0 for report in reports)
    if spec.trace_stage is not None:
        return Outcome(Status.OK, allocated_bytes=allocated)
    if spec.task == "slice":
        return Outcome(Status.OK, pieces=reports[0].pieces, gpu=reports[0].gpu)
    steps = reports[0].steps  # each is the slowest rank's time, on which all agree
    if not any(step.applied for step in steps):
        return Outcome(Status.ERROR, f"all {len(steps)} steps had gradients that were not finite, and were skipped")
    if len(times := settled(steps)) < FEWEST_TIMED_STEPS:
        return Outcome(
            Status.ERROR,
            f"still warming up after {len(steps)} steps; raise max_steps_per_run, with trials.retry_failed=true",
        )
    behind = is_behind(times, spec.budget)
    return Outcome(
        Status.PRUNED if behind else Status.OK,
        message=f"stopped early: every step took over {spec.budget.prune_above:.4g} s" if behind else "",
        extrapolated=spec.shortened_to is not None,
        step_times=tuple(times),
        allocated_bytes=allocated,
        device_bytes=max(report.device_bytes or 0 for report in reports),
        gpu=_combined([report.gpu for report in reports if report.gpu]),
    )


def _failure(reports: Sequence[RankReport | None], launch: Launch, ending: Ending) -> Outcome | None:
    failed = [(rank, report) for rank, report in enumerate(reports) if report and report.status is not Status.OK]
    # Running out of memory is always a cause. Among other errors, the later ones are peers that lost the first.
    failed.sort(key=lambda pair: (pair[1].status is not Status.OOM, pair[1].finished_at))
    died_first = ending.exit_code < 0 and reports[ending.rank] is None
    if ending.reason == "host_oom":
        return Outcome(Status.HOST_OOM, f"the kernel killed rank {ending.rank}: the host ran out of memory")
    if failed and (failed[0][1].status is Status.OOM or not died_first):
        rank, report = failed[0]
        return Outcome(report.status, f"rank {rank}: {report.message}")
    if ending.reason == "timeout":
        return Outcome(Status.TIMEOUT, f"not done after {launch.max_seconds / 60:.3g} minutes (max_minutes_per_run)")
    if ending.reason == "stalled":
        return Outcome(Status.TIMEOUT, f"no progress for {launch.stall_seconds:g} s (trials.stall_seconds)")
    if ending.reason == "failed" or None in reports:
        rank = ending.rank if ending.reason == "failed" else reports.index(None)
        code = ending.exit_code
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return Outcome(
            Status.ERROR, f"rank {rank} {how} and left no report. {_last_line(log_file(launch.folder, rank))}"
        )
    return None


def _read_report(folder: Path, rank: int) -> RankReport | None:
    try:
        return read_message(report_file(folder, rank), RankReport)
    except (FileNotFoundError, ValidationError):
        return None


def _last_line(log: Path, longest: int = 300) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - longest, 0))
        lines = file.read(longest).decode(errors="replace").strip().splitlines()
    return f"Its last words: {lines[-1]}" if lines else ""


def _combined(readings: Sequence[GpuReadings]) -> GpuReadings | None:
    def over_ranks(values: list[float | None], combine: Callable[[list[float]], float]) -> float | None:
        known = [value for value in values if value is not None]
        return combine(known) if known else None

    if not readings:
        return None
    return GpuReadings(
        name=" + ".join(sorted({gpu.name for gpu in readings})),
        utilization_percent=over_ranks([gpu.utilization_percent for gpu in readings], statistics.fmean),
        power_watts=over_ranks([gpu.power_watts for gpu in readings], statistics.fmean),
        temperature_celsius=over_ranks([gpu.temperature_celsius for gpu in readings], max),
    )
