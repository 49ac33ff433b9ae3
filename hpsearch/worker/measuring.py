"""Times real optimizer steps."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from hpsearch.core.protocol import RankReport, TrialSpec, profile_file
from hpsearch.core.timing import Step, extrapolated, is_nan, time_steps, warm_up
from hpsearch.worker.group import agreed_step, join_group
from hpsearch.worker.reporting import note_step, timed_report
from hpsearch.worker.training import Training


def measure(spec: TrialSpec, folder: Path, on_progress: Callable[[], None]) -> RankReport:
    host = join_group(spec.device)
    training = Training(spec, host.device, on_progress)
    whole = spec.layout.micro_batches(spec.global_batch_size)
    few = min(whole, spec.layout.micro_batches_to_fill())
    numbers = itertools.count()

    def run_step(micro_batches: int) -> Step:
        number = next(numbers)
        training.prepare(micro_batches)
        scale = training.loss_scale
        host.synchronize()
        start = time.perf_counter()
        try:
            losses, norm = training.step(number, micro_batches)
        except Exception as error:
            note_step(error, number)
            raise
        host.synchronize()
        seconds = time.perf_counter() - start
        step = agreed_step(seconds, bool(norm.isfinite()), [loss.item() / scale for loss in losses], host)
        results = f"{step.seconds:.4f} s, loss {step.loss:.4f}, norm {norm.item():.4g}"
        print(f"step {number}: {micro_batches} micro-batches, {results}", flush=True)
        # Without a loss scaler there is nothing to try next, and production would have applied it.
        return replace(step, applied=True) if is_nan(step) and spec.precision != "fp16" else step

    def run_shortened(short: int, longer: int) -> Step:
        first = run_step(short)
        return first if is_nan(first) else extrapolated({short: first, longer: run_step(longer)}, whole)

    host.limit_memory(spec.memory_bytes)
    with host.watching_memory():
        training.materialize()
        warm = run_step(few)
    if 2 * few < whole or spec.compile:
        warm = warm_up(partial(run_step, few), warm)
    with host.watching_sensors():
        timed = partial(run_shortened, *spec.shortened_to) if spec.shortened_to else partial(run_step, whole)
        steps = time_steps(timed, spec.budget, [warm])
    report = timed_report(host, training.observed_layout(), steps)  # before the profiler adds to the peak memory
    if spec.task == "profile":
        with torch.profiler.profile(record_shapes=True) as profiler:
            run_step(spec.shortened_to[0] if spec.shortened_to else whole)
        profiler.export_chrome_trace(str(profile_file(folder, dist.get_rank())))
    return report
