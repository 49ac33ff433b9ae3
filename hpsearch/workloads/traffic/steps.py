"""Estimates the time of a step of continuous batching, from the same blocks and kernels as training."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hpsearch.core.block import Block
from hpsearch.core.generation import Generation
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.operations import Exchange, Matmul, Operation, Pointwise, Slice
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Batching, Server
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.cost.collectives import Fabric
from hpsearch.models.blocks import Attention, Experts, LatentAttention, Recurrent
from hpsearch.models.quantized import with_stored_weights
from hpsearch.workloads.serve.cost import is_attention
from hpsearch.workloads.traffic.cache import CacheSize, cache_size
from hpsearch.workloads.traffic.kernels import ServerKernels, is_routed
from hpsearch.workloads.traffic.scheduler import Chunk

_KNOTS = (0, *(2**power for power in range(26)))  # the token counts between which times are interpolated
_LOGIT_PASSES = 20  # bytes that sampling moves for each logit


class Steps:
    """Data-parallel attention ranks step together, as do a pipeline's batches, so all wait for the busiest."""

    def __init__(self, job: Job, server: Server, layout: Layout, stored: Quantization | None) -> None:
        assert server.batching and job.generation
        self._job, self._server, self._layout, self._stored, self._speeds = job, server, layout, stored, server.batching
        self._part = Slice(profile=server, tp=layout.tp, element_bytes=ELEMENT_BYTES[job.precision])
        self._blocks = Counter[Block]()
        for kind, count in Counter(job.model.layer_kinds).items():
            for block in job.model.distinct_layers[kind]:
                # A server's kernel for the experts adds their biases itself.
                self._blocks[replace(block, bias=False) if isinstance(block, Experts) else block] += count
        self._lanes, self._time = layout.dp * layout.pp, ServerKernels(job, server, layout, stored).seconds
        self._as_slowest = layout.pp * max(layout.stage_layers) / job.model.total_layers
        self._own, self._routed = _table(self._own_seconds), _table(self._routed_seconds)
        self._prompt, self._sampling = _table(self._prompt_seconds), _table(self._sampling_seconds)
        self._reading = self._reading_seconds(job.generation)
        self._launching = server.batching.prompt_us_per_layer * 1e-6 * job.model.total_layers

    def seconds(self, decoding: int, context: float, chunks: Sequence[Chunk], most_tokens: int) -> float:
        """`most_tokens` is the most that one batch of a pipeline takes."""
        lanes, sequences = self._lanes, -(-decoding // self._lanes)
        per_token, per_sequence = self._reading
        device = sequences * (per_token * context / decoding + per_sequence) if decoding else 0
        if not chunks:
            routed = self._routed(-(-decoding // self._layout.pp))
            return device + self._own(sequences) + routed + self._sampling(sequences)
        total, largest, attention = 0, 0, 0.0
        for _, cached, size in chunks:
            total, largest = total + size, max(largest, size)
            attention += self._prompt(cached + size) - self._prompt(cached)
        if self._layout.pp > 1:
            largest = min(largest, most_tokens)
        fullest = max(largest, -(-total // lanes))
        together = max(fullest + sequences, -(-(total + decoding) // self._layout.pp))
        device += self._own(sequences + fullest) + self._routed(together) + attention * fullest / total
        return math.hypot(device, self._launching) + self._sampling(sequences + -(-len(chunks) // lanes))

    def draining(self, prompt: int, most_tokens: int) -> float:
        """The extra delay for a prompt that spans several pipeline batches, as its last batch ends after its first."""
        later = min(-(-prompt // most_tokens), self._layout.pp) - 1
        return later and later * (self._own(most_tokens) + self._routed(most_tokens)) / self._layout.pp

    def _own_seconds(self, tokens: int) -> float:
        """A rank's time for its own tokens, without attention and the routed experts."""
        job, layout, layers = self._job, self._layout, 0.0
        for block, count in self._blocks.items():
            operations = with_stored_weights(block, block.at_length(tokens).operations(self._part), self._stored)
            seconds = self._time(one for one in operations if not is_attention(one) and not is_routed(one))
            layers += count * (seconds + self._extra_us(block) * 1e-6)
        size, fabric = tokens * job.model.hidden_size * self._part.element_bytes, Fabric(job.hardware, self._server)
        sending = fabric.send(size, layout.pp, layout.tp) + self._server.host_us_per_send * 1e-6
        entering = self._time(job.model.embedding.at_length(tokens).operations(self._part))
        return entering + layers * self._as_slowest + (layout.pp > 1) * layout.pp * sending

    def _extra_us(self, block: Block) -> float:
        """The microseconds for the small kernels that serving adds to a block."""
        if isinstance(block, LatentAttention):
            return self._speeds.attention_us + self._speeds.latent_us
        if isinstance(block, Experts):
            return self._speeds.routing_us
        return self._speeds.attention_us * isinstance(block, Attention | Recurrent)

    def _routed_seconds(self, tokens: int) -> float:
        """The routed experts' time. They get the tokens of all data-parallel ranks, gathered and scattered again."""
        layout, seconds = self._layout, 0.0
        ranks = layout.tp * layout.dp
        for block, count in self._blocks.items():
            if isinstance(block, Experts):
                read, visits = _busiest_rank(block, tokens, layout.ep, self._speeds)
                whole = block.at_length(tokens).operations(self._part.but(tp=ranks // layout.ep))
                products = [
                    replace(one, m=visits / read, batch=1)
                    for one in whole
                    if isinstance(one, Matmul) and is_routed(one)
                ]
                grouped = with_stored_weights(block, (replace(one, batch=read) for one in products), self._stored)
                size = tokens * block.hidden * self._part.element_bytes
                crossing = [Exchange("etp", size, ("all_gather", "reduce_scatter"), ())] * (layout.dp > 1)
                seconds += count * self._time([*grouped, *crossing])
        return seconds * self._as_slowest

    def _prompt_seconds(self, length: int) -> float:
        """Attention's time over a whole prompt. A chunk's time is the difference between its end and its start."""
        seconds = 0.0
        for block, count in self._blocks.items():
            seconds += count * self._time(filter(is_attention, block.at_length(length).operations(self._part)))
        speeds, is_fp8 = self._speeds, self._job.traffic and self._job.traffic.has_fp8_cache
        return seconds * self._as_slowest / (speeds.fp8_attention_speed if is_fp8 else speeds.attention_speed)

    def _reading_seconds(self, generation: Generation) -> CacheSize:
        """The time for a decoded token to read its cache and write any state. Latent attention may be compute-bound."""
        device, per_token, per_sequence = self._job.hardware.device, 0.0, 0.0
        bandwidth = device.memory_gb_per_s * 1e9 * self._speeds.cache_speed
        rate = device.peak_tflops[self._job.precision] * 1e12 * self._speeds.latent_speed
        for block, count in self._blocks.items():
            size, flops = cache_size(self._job, block, self._part, generation.total_len), 0.0
            if isinstance(block, Attention) and size.per_sequence:
                size = CacheSize(0, size.per_sequence * _share_in_use(block, generation))
            if isinstance(block, LatentAttention):
                flops = 2 * block.heads / self._part.tp * (2 * block.kv_rank + block.rotary_dim)
            per_token += count * max(size.per_token / bandwidth, flops / rate)
            per_sequence += count * size.per_sequence * (1 + isinstance(block, Recurrent)) / bandwidth
        return CacheSize(per_token * self._as_slowest, per_sequence * self._as_slowest)

    def _sampling_seconds(self, sequences: int) -> float:
        """The time for sampling and for the CPU's work between steps. A pipeline's last stage does this per batch."""
        head, part, speeds = self._job.model.head, self._part, self._speeds
        logits = sequences * head.vocab
        operations: list[Operation] = [
            Matmul(sequences, head.rows(part), head.hidden, role="head"),
            Exchange("tp", logits * part.element_bytes, ("all_gather",), ()),
            Pointwise(logits, (_LOGIT_PASSES, 0), (4, 0)),
        ]
        return self._layout.pp * (self._time(operations) + (speeds.step_us + sequences * speeds.sequence_us) * 1e-6)


def _busiest_rank(block: Experts, tokens: int, ep: int, speeds: Batching) -> tuple[float, float]:
    """How many experts the busiest rank reads, and how many tokens they get. Tokens' choices are correlated."""
    unlike = 1 + (tokens - 1) * speeds.routing_spread
    chance, held = 1 - (1 - block.per_token / block.count) ** unlike, block.count / ep
    luck = math.sqrt(2 * math.log(ep) * held * chance * (1 - chance))  # for the largest of `ep` binomials
    read = min(held * chance + luck, held, block.count * chance)
    return read, max(tokens * block.per_token / ep * (speeds.imbalance if ep > 1 else 1), read)


def _share_in_use(block: Attention, generation: Generation) -> float:
    """The mean fraction of the block's window or chunk that is filled during an answer."""
    positions, span = np.arange(generation.input_len, generation.total_len), block.window or block.chunk or 1
    return float((np.minimum(positions, span) if block.window else positions % span + 1).mean() / span)


def _table(seconds_at: Callable[[int], float]) -> Callable[[int], float]:
    at_knot = cache(lambda tokens: tokens and seconds_at(tokens))

    @cache
    def seconds(tokens: int) -> float:
        above = bisect_left(_KNOTS, tokens, 1, len(_KNOTS) - 1)
        low, high = _KNOTS[above - 1], _KNOTS[above]
        return float(at_knot(low) + (at_knot(high) - at_knot(low)) * (tokens - low) / (high - low))

    return seconds
