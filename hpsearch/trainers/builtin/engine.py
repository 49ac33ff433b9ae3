"""Runs a trial of the built-in engine: writes its spec, launches it, and reads its ranks' reports."""

import re
import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from hpsearch.backends.launch import Ending, Launch, Launcher
from hpsearch.core import libraries
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import SchedulerError
from hpsearch.core.estimate import Estimate
from hpsearch.core.failures import Cause
from hpsearch.core.files import tail
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.libraries import OLDEST
from hpsearch.core.protocol import (
    NO_GPU,
    SPEC_FILE,
    RankReport,
    TrialSpec,
    as_json,
    log_file,
    read_message,
    report_file,
)
from hpsearch.core.request import TrialSettings
from hpsearch.core.serving import job_of_trial
from hpsearch.core.trial import Fault, GpuReadings, Order, Outcome, Source, Status
from hpsearch.trainers import outcomes
from hpsearch.trainers.attempts import USUAL_STALL_SECONDS, Attempts, budget_of, time_limit

TRAINING_MODULE = "hpsearch.worker.trial"
_REVISION = 1  # raise it when a change to the worker makes stored timings or memory incomparable
_FEWEST_IN_A_SHORT_STEP = 8
_FORKED_CUDA = re.compile("re-initialize CUDA|initialization error|driver initialization failed")
_FAILED_IMPORT = re.compile(r"^(?:Import|ModuleNotFound)Error: (.*)\s*\Z", re.MULTILINE)


def versions() -> dict[str, str | None]:
    """A version is None if the library is not installed here, as in a plan or when ranks have their own environment."""
    return {"worker": str(_REVISION)} | {library: libraries.installed_version(library) for library in OLDEST}


@dataclass
class TorchEngine:
    job: Job
    source: Source
    settings: TrialSettings
    launcher: Launcher
    cache: Path | None = None  # for compiled kernels
    cluster: Cluster = field(default_factory=Cluster)
    profile: bool = False
    imports_start_cuda: threading.Event = field(default_factory=threading.Event)  # once set, ranks cannot be forked

    def run(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        """Runs one trial. `estimate` is None for a single-device profile (a slice)."""
        outcome = self._attempt(order, estimate, folder)
        if not self.imports_start_cuda.is_set() and _FORKED_CUDA.search(outcome.message):
            self.imports_start_cuda.set()
            outcome = self._attempt(order, estimate, folder)
        return outcome

    def _attempt(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        layout, job, settings = order.layout, job_of_trial(self.job, order.layout), self.settings
        device = job.hardware.device
        measuring, tracing = self.source is Source.MEASURED, self.source is Source.TRACED
        spec = TrialSpec(
            model=job.model,
            global_batch_size=job.global_batch_size,
            precision=job.precision,
            layout=layout,
            device=device.kind,
            memory_bytes=int(device.memory_bytes),
            budget=budget_of(order, estimate, settings),
            task="slice" if self.source is Source.PROFILED else "profile" if self.profile else "time",
            repeats_kv_heads=not job.has_flash_kernel,
            compile=settings.compile,
            shortened_to=_shortened(layout, job.global_batch_size) if order.may_shorten else None,
            trace_stage=estimate.fullest_stage if tracing and estimate else None,
            generation=job.generation,
        )
        environment = {"CUDA_VISIBLE_DEVICES": ""} if tracing or device.kind == "cpu" else {}
        if self.cache:
            environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache.absolute())
        launch = Launch(
            module="hpsearch.worker.generation.trial" if job.generation else TRAINING_MODULE,
            folder=folder.absolute(),
            ranks=layout.world_size if measuring else 1,
            nodes=job.hardware.num_nodes if measuring else 1,
            on_gpus=device.kind == "cuda" and not tracing,
            max_seconds=time_limit(estimate, settings),
            stall_seconds=settings.stall_seconds or USUAL_STALL_SECONDS,
            share_imports=not self.imports_start_cuda.is_set(),
            later_imports=("hpsearch.worker.pipeline",) if layout.pp > 1 and not job.generation else (),
            environment=environment,
        )
        attempts = Attempts(self.launcher, self.cluster)
        outcome = attempts.run(order, launch, {SPEC_FILE: as_json(spec)}, lambda: Reports(spec, launch))
        return replace(outcome, devices=0) if tracing else outcome


@dataclass(frozen=True)
class Reports:
    """Observes a trial whose ranks write their own reports."""

    spec: TrialSpec
    launch: Launch

    def has_seen_enough(self) -> bool:
        return False  # the ranks decide when to stop

    def outcome(self, ending: Ending) -> Outcome:
        return read_outcome(self.spec, self.launch, ending)


def _shortened(layout: Layout, global_batch_size: int) -> tuple[int, int] | None:
    """Returns the micro-batch counts of two short steps to time in place of a long one, if that saves two thirds."""
    few = max(layout.micro_batches_to_fill(), _FEWEST_IN_A_SHORT_STEP)
    return (few, 3 * few) if layout.micro_batches(global_batch_size) >= 12 * few else None


def read_outcome(spec: TrialSpec, launch: Launch, ending: Ending) -> Outcome:
    """A trial succeeds only if every rank reports success, on the layout that was asked for."""
    found = [_read_report(launch.folder, rank) for rank in range(launch.ranks)]
    if failure := _failure(found, launch, ending):
        if NO_GPU in failure.message:
            raise SchedulerError(f"No trial can run: {failure.message}. Install a build of torch that has CUDA.")
        if not any(found) and (cause := failed_import(launch, ending.rank)):
            fix = "Install the missing package there, or see docs/engine.md for a container without a network"
            raise SchedulerError(f"No trial can run in the ranks' Python environment: {cause}. {fix}.")
        return failure
    reports = [report for report in found if report]
    for report in reports:
        if report.layout != spec.layout:
            ran = f"{report.layout.name} with stages {report.layout.stage_layers}" if report.layout else "nothing"
            return Outcome(Status.ERROR, f"asked for {spec.layout.name}, but it ran {ran}", fault=Fault.LAYOUT)
    allocated = max(report.allocated_bytes or 0 for report in reports)
    if spec.trace_stage is not None:
        return Outcome(Status.OK, allocated_bytes=allocated)
    if spec.task == "slice":
        return Outcome(Status.OK, pieces=reports[0].pieces, gpu=reports[0].gpu)
    timed = outcomes.from_steps(reports[0].steps, spec.budget)  # all ranks report the slowest rank's time
    if not timed.step_times:
        return timed
    return replace(
        timed,
        extrapolated=spec.shortened_to is not None,
        allocated_bytes=allocated,
        device_bytes=max(report.device_bytes or 0 for report in reports),
        gpu=_combined([report.gpu for report in reports if report.gpu]),
    )


def failed_import(launch: Launch, rank: int) -> str | None:
    """Returns the import error that ended a rank. Such a rank never reached its layout, and would fail on any other."""
    match = _FAILED_IMPORT.search(tail(log_file(launch.folder, rank)))
    return match[1].rstrip(".") if match else None


def _failure(reports: Sequence[RankReport | None], launch: Launch, ending: Ending) -> Outcome | None:
    failed = [(rank, report) for rank, report in enumerate(reports) if report and report.status is not Status.OK]
    # Running out of memory is always the root cause. Of other errors the first is, since later ones are from its peers.
    failed.sort(key=lambda pair: (pair[1].status is Status.ERROR, _cause(pair[1]).is_echo, pair[1].finished_at))
    died_first = ending.exit_code < 0 and reports[ending.rank] is None
    if failed and ending.reason not in ("host_oom", "lost"):
        rank, report = failed[0]
        if report.status is not Status.ERROR or not died_first:
            fault = _cause(report).fault if report.status.may_be_a_mishap else None
            return Outcome(report.status, f"rank {rank}: {report.message}", fault=fault)
    if ending.reason == "finished" and None in reports:
        ending = Ending("failed", reports.index(None))
    return outcomes.from_ending(launch, ending, missing=" and left no report")


def _cause(report: RankReport) -> Cause:
    return report.cause or Cause.CRASH


def _read_report(folder: Path, rank: int) -> RankReport | None:
    try:
        return read_message(report_file(folder, rank), RankReport)
    except (FileNotFoundError, ValidationError):
        return None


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
