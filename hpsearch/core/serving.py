"""The types of the inference searches. For a static batch, a layout's `mbs` is the whole batch of prompts."""

import math
from dataclasses import dataclass, field, replace

import pydantic

from hpsearch.core.estimate import Estimate
from hpsearch.core.hardware import STRICT, Efficiency, Hardware, NonNegative, Positive
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.core.quantization import Quantization
from hpsearch.core.traffic import Load, Service


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class Batching:
    """How a server performs under traffic. The default speeds are the priors of benchmarks/serving_accuracy.py."""

    max_num_seqs: pydantic.PositiveInt = 1024  # this and the next are defaults for the rows of a layouts file
    max_num_batched_tokens: pydantic.PositiveInt = 8192

    # Factors on the rates in conf/hardware/, which describe training.
    matmul_speed: Positive = 1
    fp8_speed: Positive = 0.9  # this and the next three replace matmul_speed for quantised weights
    blockwise_speed: Positive = 0.7  # fp8 with a scale for each block
    fp4_speed: Positive = 0.9
    widening_speed: Positive = 0.7  # for quantised weights that are dequantised before the matmul
    expert_speed: Positive = 0.7  # an extra factor for the matmuls of experts
    corner: Positive = 4  # a matmul's time is the p-norm of its compute time and memory time, with this p
    pointwise_speed: Positive = 1
    read_speed: Positive = 1  # for the memory traffic of a matmul
    stored_read_speed: Positive = 0.9  # the same, with quantised weights
    expert_read_speed: Positive = 0.9
    attention_speed: Positive = 0.9  # during prefill
    fp8_attention_speed: Positive = 1.3  # replaces attention_speed with an fp8 KV cache
    link_speed: Positive = 0.8
    link_latency: Positive = 0.3
    kernel_latency: Positive = 0.7
    # Fractions of the GPU's peak rates while a decoded token reads its KV cache.
    cache_speed: Positive = 0.8
    latent_speed: Positive = 0.5  # of peak FLOPs, for latent attention

    routing_spread: Positive = 0.7  # tokens' choices of experts are correlated: each extra one counts as this many
    imbalance: Positive = 1.3  # the busiest EP rank's tokens, relative to a balanced share

    attention_us: Positive = 10  # small kernels in each layer: for attention, extra for latent attention, for routing
    latent_us: Positive = 15
    routing_us: Positive = 15
    step_us: Positive = 300  # the time per step for which the GPU waits for the CPU
    sequence_us: Positive = 3
    prompt_us_per_layer: Positive = 400  # CPU time in a step with a prefill, which cannot use a full CUDA graph
    request_ms: Positive = 10  # the delay before a request reaches the scheduler
    lag_steps: Positive = 1  # the steps between computing a token and sending it


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class Server(Profile):
    """The contents of a file in conf/server/. Only the inherited fields that concern the forward pass apply."""

    cache_speed: Efficiency = 1  # the fraction of memory bandwidth that attention reaches when it reads the KV cache
    wait_us_per_collective: NonNegative = 0  # the time that a GPU waits for the slowest rank
    host_us_per_token: NonNegative = 0  # CPU time per pass through the model, in addition to kernel launches
    prefill_tokens: pydantic.PositiveInt | None = None  # the most tokens that it prefills at once
    loads_quantized: bool = False  # it keeps a quantised checkpoint's weights quantised in memory
    batching: Batching | None = None  # for a server that batches continuously


@dataclass(frozen=True)
class ServingEstimate(Estimate):
    """An estimate whose time is the latency of a batch, and whose activations include the KV cache."""

    first_token: float
    cache_bytes: float


@dataclass(frozen=True)
class TrafficEstimate(Estimate):
    """An estimate whose step is one request. Its activations include only the KV cache that the load needs."""

    service: Service | None  # None if the layout does not fit
    cache_bytes: float = 0
    admitted: int = 0  # the number of full-length requests that one rank's KV cache holds
    preemptions: float = 0  # per request
    trial: Load | None = field(default=None, repr=False)  # the load that a trial of this layout sends
    trial_seconds: float = 0  # how long that load lasts

    @property
    def step_time(self) -> float:
        return self.service.latency if self.service else 0

    def seconds_of_trial(self, steps: int) -> float:
        return self.trial_seconds


@dataclass(frozen=True, kw_only=True)
class VllmModel:
    name: str | None = None  # a hub name or a folder
    arguments: tuple[str, ...] = ()  # the user's own arguments
    positions: int | None = None  # the most tokens that a request may have, if known
    quantization: Quantization | None = None
    takes_images_whole: bool = False  # image tokens attend to each other, so chunked prefill must not split an image
    memory_headroom: float = 0.05  # the KV cache fills the rest of the GPU


def per_gpu(layout: Layout, latency: float) -> float:
    """The throughput in samples per second per GPU."""
    return layout.mbs / latency / layout.world_size


def replica_of(job: Job, layout: Layout) -> Job:
    """The job on the fewest nodes that hold the layout's ranks."""
    nodes = math.ceil(layout.world_size / job.hardware.gpus_per_node)
    hardware = Hardware(job.hardware.device, nodes, math.ceil(layout.world_size / nodes))
    return replace(job, hardware=hardware, global_batch_size=layout.mbs)


def job_of_trial(job: Job, layout: Layout) -> Job:
    """The job as a trial runs it. Inference uses only the layout's ranks, and training uses all GPUs."""
    return replica_of(job, layout) if job.generation else job
