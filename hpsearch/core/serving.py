"""The types of the inference search. Its layouts are single replicas, whose `mbs` is the whole batch of prompts."""

import math
from dataclasses import dataclass, replace

import pydantic

from hpsearch.core.estimate import Estimate
from hpsearch.core.generation import Generation
from hpsearch.core.hardware import STRICT, Efficiency, Hardware, NonNegative
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.request import Request
from hpsearch.core.result import Result
from hpsearch.core.trainer import Trainer


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class Server(Trainer):
    """A file of conf/server/. Of a trainer's habits, those of the forward pass apply."""

    cache_speed: Efficiency = 1  # of the memory's bandwidth, when attention reads the KV cache
    wait_us_per_collective: NonNegative = 0  # on the device, for the slowest rank to arrive
    host_us_per_token: NonNegative = 0  # for each pass through the model, beyond its kernels
    prefill_tokens: pydantic.PositiveInt | None = None  # the most that it takes in at once


@dataclass(frozen=True)
class Forecast(Estimate):
    """Its time is a batch's latency, and its activations include the KV cache."""

    first_token: float
    cache_bytes: float


@dataclass(frozen=True, kw_only=True)
class VllmModel:
    name: str | None  # a hub name or a folder
    arguments: tuple[str, ...]  # the user's own


@dataclass(frozen=True, kw_only=True)
class ServingRequest(Request):
    """Its hardware is the most that one replica may use."""

    trainer: Server
    generation: Generation
    max_latency: float | None  # seconds
    vllm: VllmModel

    def config_name(self, layout_name: str) -> str:
        return f"{self.job.model.family}_{self.size_name}_inference_{layout_name}"


@dataclass(frozen=True)
class Standing:
    """A row of the inference summary. One that misses the latency limit has no rank."""

    result: Result
    rank: int | None
    on_frontier: bool  # no other row has both a lower latency and a higher throughput


def name_of(layout: Layout) -> str:
    return f"tp{layout.tp}_pp{layout.pp}_bs{layout.mbs}"


def per_gpu(layout: Layout, latency: float) -> float:
    """Samples a second."""
    return layout.mbs / latency / layout.world_size


def latency_of(result: Result) -> float:
    assert result.step_time is not None
    return result.step_time


def throughput_of(result: Result) -> float:
    return per_gpu(result.layout, latency_of(result))


def are_tied(one: Result, other: Result) -> bool:
    """Whether their measured throughputs lie within two standard errors of each other."""
    error = math.hypot(*(result.time_error / latency_of(result) for result in (one, other)))
    return abs(math.log(throughput_of(one) / throughput_of(other))) < 2 * error


def replica_of(job: Job, layout: Layout) -> Job:
    """The job on as few nodes as hold the layout's ranks."""
    nodes = math.ceil(layout.world_size / job.hardware.gpus_per_node)
    hardware = Hardware(job.hardware.device, nodes, math.ceil(layout.world_size / nodes))
    return replace(job, hardware=hardware, global_batch_size=layout.mbs)
