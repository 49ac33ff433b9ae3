"""Predicts one run of a serving benchmark, as a row of a layouts file describes it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Server
from hpsearch.core.traffic import Load
from hpsearch.core.trial import Status
from hpsearch.core.units import readable
from hpsearch.workloads.traffic import loads
from hpsearch.workloads.traffic.cache import Caches
from hpsearch.workloads.traffic.plan import grid_refusal
from hpsearch.workloads.traffic.replica import Replica
from hpsearch.workloads.traffic.steps import Steps

_ROUNDS, _OFFLINE_ROUNDS = 10, 3  # the requests per user, and per batch slot in an offline run
_MOST_USERS = 2**14


@dataclass(frozen=True)
class Benchmark:
    """One benchmark run. An offline run has an infinite request rate."""

    job: Job
    server: Server
    layout: Layout
    stored: Quantization | None
    shortest: float  # the shortest request length, as a fraction of the stated length
    caveat: str = ""  # says so if another family stands in for the model's


@dataclass(frozen=True)
class Forecast:
    """The prediction for one run. Times are means, in seconds."""

    status: Status
    reason: str = ""
    first_token: float | None = None
    per_token: float | None = None
    tokens_per_gpu: float | None = None  # per second


def forecasts(runs: Iterable[Benchmark]) -> list[Forecast]:
    known: dict[object, Steps] = {}  # many runs differ only in their load
    return [_forecast(run, known) for run in runs]


def _forecast(run: Benchmark, known: dict[object, Steps]) -> Forecast:
    job, layout, speeds = run.job, run.layout, run.server.batching
    assert speeds and job.traffic
    if reason := grid_refusal(job, run.server, layout, None):  # a row does not give its quantisation groups
        return Forecast(Status.INVALID, reason)
    if (job.traffic.users or 0) > _MOST_USERS:
        return Forecast(Status.INVALID, f"a concurrency above {_MOST_USERS:,} is not simulated")
    caches = Caches(job, run.server, layout, run.stored, capacity := job.hardware.device.memory_bytes)
    if not (admitted := caches.most_sequences()):
        memory, stage = caches.memory(1)
        return Forecast(Status.OOM, f"stage {stage} needs {readable(memory.total)} of {readable(capacity)}")
    layout = layout.but(mbs=min(layout.mbs, layout.batched_tokens, admitted))
    key = (
        job.model,
        repr((job.hardware, job.precision, job.generation)),
        job.traffic.has_fp8_cache,
        run.server,
        run.layout,
        run.stored,
    )
    known[key] = known.get(key) or Steps(job, run.server, layout, run.stored)
    replica = Replica(job, layout, speeds, known[key], caches)
    answers = replica.serve(load := _load(run, replica)).answers
    tokens = sum(answer.output_len for answer in answers)
    rate, capacity = job.traffic.rate or 0, replica.capacity
    if load.users:
        throughput = tokens / max(answer.sent + answer.latency for answer in answers)
    else:
        throughput = min(rate, capacity) * tokens / len(answers)
    later = [(one.latency - one.first_token) / (one.output_len - 1) for one in answers if one.output_len > 1]
    found = Forecast(
        Status.OK,
        first_token=fmean(answer.first_token for answer in answers),
        per_token=fmean(later) if later else None,
        tokens_per_gpu=throughput / layout.world_size,
    )
    if rate > capacity:  # the wait for a first token then depends on how long the run is
        overloaded = f"overloaded: it can serve only {capacity:.3g} requests a second, so the queue keeps growing"
        return replace(found, first_token=None, reason=overloaded * math.isfinite(rate))
    return found


def _load(run: Benchmark, replica: Replica) -> Load:
    generation, traffic = run.job.generation, run.job.traffic
    assert generation and traffic
    if traffic.users:
        return loads.as_benchmarks_do(generation, traffic.users, _ROUNDS, run.shortest)
    assert traffic.rate
    if math.isinf(traffic.rate):
        return loads.as_benchmarks_do(generation, replica.most_sequences, _OFFLINE_ROUNDS, run.shortest)
    in_flight = replica.in_flight(traffic.rate)
    return loads.at_a_rate(generation, traffic.rate, in_flight, loads.enough(in_flight, is_closed=False))
