"""Estimates a rank's memory apart from the KV cache, and how many sequences fit in the rest."""

import math
from collections import Counter
from typing import NamedTuple

from hpsearch.core.block import Block
from hpsearch.core.estimate import Memory
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.operations import Slice
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Server
from hpsearch.core.units import ELEMENT_BYTES, GIB, counted, readable
from hpsearch.cost.stages import Stage, Stages
from hpsearch.models.blocks import Attention, Experts
from hpsearch.workloads.serve.cost import weight_bytes, working_bytes
from hpsearch.workloads.traffic.scheduler import BLOCK, Capacity

TOO_LONG = "does not hold one request"
_GRAPH_BYTES = GIB  # assumed, for the CUDA graphs of all batch sizes
_BYTES_PER_LOGIT = 24  # vLLM reserves memory to sample a full batch, which sorts fp32 copies of the logits
_BATCHES_IN_FLIGHT = 2  # the next is scheduled while one runs


class CacheSize(NamedTuple):
    per_token: float
    per_sequence: float  # a fixed size, independent of the sequence's length

    def of(self, tokens: float) -> float:
        return self.per_token * math.ceil(tokens / BLOCK) * BLOCK + self.per_sequence


def cache_size(job: Job, block: Block, part: Slice, length: int) -> CacheSize:
    """A block's cache size in bytes for sequences of about `length`. A shorter window counts as always full."""
    if not isinstance(block, Attention):
        return CacheSize(0, block.cache_bytes(part, length))
    assert job.traffic
    token = block.cache_bytes(part.but(element_bytes=1) if job.traffic.has_fp8_cache else part, 1)
    span = block.window or block.chunk
    return CacheSize(0, token * (span + BLOCK)) if span and span + BLOCK < length else CacheSize(token, 0)


class Caches:
    """The KV cache of each pipeline stage of one data-parallel rank, given the layout's tokens per step."""

    def __init__(self, job: Job, server: Server, layout: Layout, stored: Quantization | None, limit: float) -> None:
        """`limit` is the number of bytes that a GPU may use."""
        assert job.generation and job.traffic
        self._job, self._layout, self._limit, self._length = job, layout, limit, job.generation.total_len
        # However a stage's ranks split the experts, each holds the same share of them.
        self._part = Slice(profile=server, tp=layout.tp, ep=layout.dp, element_bytes=ELEMENT_BYTES[job.precision])
        self._stages = Stages(job.model.layer_kinds, layout).each
        self._weights = [weight_bytes(job.model, stage, self._part, stored) for stage in self._stages]
        self._sizes = [self._size(stage, self._length) for stage in self._stages]
        self._longest_request = max(job.traffic.longest, self._length)
        self._longest = max(job.traffic.max_model_len or 0, self._longest_request)
        self._of_longest = [self._size(stage, self._longest).of(self._longest) for stage in self._stages]
        self._passing = [self._passing_bytes(stage) for stage in self._stages]
        self._working = max(map(self._working_bytes, job.model.layer_blocks))

    def memory(self, sequences: int) -> tuple[Memory, int]:
        """The least memory with which the server starts and holds `sequences` full requests, and the fullest stage."""
        memories = [
            (beside := self._beside_cache(at, sequences))._replace(
                activations=beside.activations + max(sequences * size.of(self._length), self._of_longest[at])
            )
            for at, size in enumerate(self._sizes)
        ]
        fullest = max(range(len(memories)), key=lambda at: memories[at].total)
        return memories[fullest], fullest

    def most_sequences(self) -> int:
        """The most full requests that the cache holds, or 0 if the server would not start."""
        if self.memory(1)[0].total > self._limit:
            return 0
        counts = []
        for at, size in enumerate(self._sizes):
            free, logits = self._limit - self._beside_cache(at, 0).total, self._beside_cache(at, 1).logits
            counts += [free / (size.of(self._length) + logits or 1), (free - self._of_longest[at]) / (logits or 1)]
        return int(min(counts))

    def why_not(self, sequences: int) -> str:
        """Explains why the cache cannot hold `sequences` requests."""
        if admitted := self.most_sequences():
            return (
                f"its KV cache holds only {counted(admitted, 'sequence')} of {self._length:,} tokens, not {sequences:,}"
            )
        at = self.memory(1)[1]
        beside, limit = self._beside_cache(at, 1).total, readable(self._limit)
        request = self._longest_request
        if (needed := beside + self._size(self._stages[at], request).of(request)) > self._limit:
            return f"needs {readable(needed)} of the {limit} that it may use"
        fitting = 2 ** int(math.log2(max(self._longest * (self._limit - beside) / self._of_longest[at], 1)))
        return (
            f"its KV cache of {readable(self._limit - beside)} {TOO_LONG} of {self._longest:,} tokens, so the server "
            f"would not start. It would start with max_model_len={max(fitting, request)}"
        )

    def capacity(self, sequences: int) -> Capacity:
        """The capacity of a whole replica, which the stage that runs out first decides."""
        layout, free = self._layout, self.free_bytes(sequences)
        at = max(range(len(free)), key=lambda at: self._sizes[at].of(self._length) / free[at])
        per_token, per_sequence = self._sizes[at]
        block = per_token * BLOCK or 1
        # This overestimates a request that is far longer than usual, since that request outgrows more windows.
        blocks = max(free[at] // block, math.ceil(self._longest / BLOCK) + math.ceil(per_sequence / block))
        lanes = layout.dp * layout.pp
        return Capacity(
            sequences=sequences * layout.dp,
            tokens=layout.batched_tokens * lanes,
            blocks=blocks * layout.dp,
            blocks_per_sequence=math.ceil(per_sequence / block),
            chunk=layout.batched_tokens * layout.pp,  # a prompt stays on its data-parallel rank
        )

    def free_bytes(self, sequences: int) -> list[float]:
        """The memory that each stage has left for its KV cache."""
        return [self._limit - self._beside_cache(at, sequences).total for at in range(len(self._stages))]

    def _beside_cache(self, at: int, sequences: int) -> Memory:
        device = self._job.hardware.device
        return Memory(
            weights=self._weights[at],
            activations=self._working + self._passing[at],
            logits=self._stages[at].last * sequences * self._job.model.vocab_size * _BYTES_PER_LOGIT,
            buffers=_GRAPH_BYTES * (device.kind == "cuda"),
            context=device.context_gib * GIB,
        )

    def _size(self, stage: Stage, length: int) -> CacheSize:
        per_token = per_sequence = 0.0
        for kind, count in Counter(stage.chunks[0]).items():
            for block in self._job.model.distinct_layers[kind]:
                size = cache_size(self._job, block, self._part, length)
                per_token, per_sequence = per_token + count * size.per_token, per_sequence + count * size.per_sequence
        return CacheSize(per_token, per_sequence)

    def _passing_bytes(self, stage: Stage) -> float:
        """A sliding-window layer holds all tokens of the steps in flight before it frees the early ones."""
        windowed = self._size(stage, 1).per_token - self._size(stage, self._longest).per_token
        tokens = max(self._layout.pp, _BATCHES_IN_FLIGHT) * self._layout.batched_tokens
        return windowed * tokens

    def _working_bytes(self, block: Block) -> float:
        tokens = self._layout.batched_tokens
        # Each rank's experts must have room for the tokens of all ranks.
        return working_bytes(
            block.at_length(tokens * self._layout.dp if isinstance(block, Experts) else tokens), self._part
        )
