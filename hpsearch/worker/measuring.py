"""Times real optimizer steps."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from hpsearch.core.protocol import RankReport, TrialSpec, profile_file
from hpsearch.core.timing import Step, extrapolated, time_steps, warm_up
from hpsearch.core.trial import Status
from hpsearch.worker.group import join_group, slowest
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
        host.synchronize()
        start = time.perf_counter()
        _, norm = training.step(number, micro_batches)
        host.synchronize()
        step = Step(slowest(time.perf_counter() - start, host), applied=bool(norm.isfinite()))
        print(f"step {number}: {micro_batches} micro-batches, {step.seconds:.4f} s, norm {norm.item():.4g}", flush=True)
        return step

    def run_shortened(short: int, longer: int) -> Step:
        return extrapolated({short: run_step(short), longer: run_step(longer)}, whole)

    host.limit_memory(spec.memory_bytes)
    with host.watching_memory():
        training.materialize()
        warm = run_step(few)
    if 2 * few < whole or spec.compile:
        warm = warm_up(partial(run_step, few), warm)
    with host.watching_sensors():
        timed = partial(run_shortened, *spec.shortened_to) if spec.shortened_to else partial(run_step, whole)
        steps = time_steps(timed, spec.budget, [warm])
    allocated, held = host.peak_memory()
    if spec.task == "profile":
        with torch.profiler.profile(record_shapes=True) as profiler:
            run_step(spec.shortened_to[0] if spec.shortened_to else whole)
        profiler.export_chrome_trace(str(profile_file(folder, dist.get_rank())))
    return RankReport(
        status=Status.OK,
        layout=training.observed_layout(),
        steps=tuple(steps),
        allocated_bytes=allocated,
        device_bytes=held,
        gpu=host.readings(),
    )
