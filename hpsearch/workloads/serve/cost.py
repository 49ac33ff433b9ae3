"""The cost model for static-batch inference: a prefill pass, and then one decode pass for each further token."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from hpsearch.core.estimate import Memory, Time, weighted_sum
from hpsearch.core.generation import Generation, group_sizes
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import Layer, Model
from hpsearch.core.operations import Exchange, FlashAttention, Matmul, Operation, Pointwise, Slice
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Server, ServingEstimate, replica_of
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.cost.collectives import Fabric
from hpsearch.cost.kernels import Kernels
from hpsearch.cost.stages import Stage, Stages
from hpsearch.models.blocks import Attention, Block, Experts, Recurrent
from hpsearch.models.quantized import bytes_saved, with_stored_weights

_STREAM_COPIES = 4  # the stage's input, the layer's input, and the block's residual and output are live together
_LOGIT_COPIES = 3  # the fp32 copies of the logits that sampling or beam search makes


def estimate_batch(
    job: Job, server: Server, generation: Generation, layout: Layout, stored: Quantization | None = None
) -> ServingEstimate:
    replica = _Replica(replica_of(job, layout), server, generation, layout, stored)
    prefill, decode = replica.pass_time(decoding=False), replica.pass_time(decoding=True)
    memories = [replica.memory(stage) for stage in replica.stages]
    fullest = max(range(layout.pp), key=lambda stage: memories[stage].total)
    time = weighted_sum([(1, prefill), (generation.output_len - 1, decode)])
    return ServingEstimate(time, memories[fullest], fullest, sum(prefill), replica.cache_bytes(replica.stages[fullest]))


@dataclass
class _Replica:
    job: Job
    server: Server
    generation: Generation
    layout: Layout
    stored: Quantization | None

    def __post_init__(self) -> None:
        model = self.job.model
        self.model = model
        self.stages = Stages(self.model.layer_kinds, self.layout).each
        self._kernels, self._groups = Kernels(self.job, self.server), group_sizes(self.layout.mbs, self.layout.pp)
        self._has_encoder = model.num_decoder_layers > 0
        self._encoder_kinds = set(self.model.layer_kinds[: model.num_layers] if self._has_encoder else ())
        self._prompt = 1 if self._has_encoder else self.generation.input_len  # the tokens that the decoder starts from

    def pass_time(self, decoding: bool) -> Time:
        """The time of one pass over the batch. Each group crosses the stages in turn; each stage runs all groups."""
        part, groups = self._slice(decoding), len(self._groups)
        layers = [
            self._time(self._layer(kind, part, decoding), part) for kind in range(len(self.model.distinct_layers))
        ]
        length = 1 if decoding else self.generation.input_len + self._has_encoder
        entry = self._time(_operations((self.model.embedding,), part, length), part)
        leave = weighted_sum(
            [(1, self._time(self._head(part), part)), (1, Time(host=self.server.host_us_per_token * 1e-6))]
        )
        send = self._send(part.tokens(length) * self.job.model.hidden_size * part.element_bytes)
        stages = [
            weighted_sum(
                [
                    (stage.first, entry),
                    *((n, layers[kind]) for kind, n in _kinds(stage)),
                    (stage.last, leave),
                    (1, send),
                ]
            )
            for stage in self.stages
        ]
        through, busiest = weighted_sum((1, stage) for stage in stages), max(map(sum, stages))
        waiting = max(groups * busiest - sum(through), 0) if decoding else (groups - 1) * busiest
        return through._replace(bubble=waiting)

    def memory(self, stage: Stage) -> Memory:
        part = self._slice(decoding=False)
        passing = [block for kind, _ in _kinds(stage) for block in self._at_prefill(kind)]
        working = max((working_bytes(block, part) for block in passing), default=0)
        working *= min(1, (self.server.prefill_tokens or math.inf) / part.tokens(self.generation.input_len))
        logits = stage.last * self._slice(decoding=True).mbs * self.job.model.vocab_size * self._bytes_per_logit(part)
        return Memory(
            weights=weight_bytes(self.model, stage, part, self.stored),
            activations=self.cache_bytes(stage) + working,
            logits=max(logits - working, 0),
            slack=self.server.fragmentation * max(working, logits) * (self.job.hardware.device.kind == "cuda"),
            context=self.job.hardware.device.context_gib * 2**30,
        )

    def cache_bytes(self, stage: Stage) -> float:
        part = replace(self._slice(decoding=True), mbs=self.layout.mbs * self.generation.beam_width)
        written = self.generation.output_len - 1  # the last token is never read
        return sum(
            count * block.cache_bytes(part, self._prompt + written, windowed=self.server.flexible_attention)
            for kind, count in _kinds(stage)
            for block in self.model.distinct_layers[kind]
            if kind not in self._encoder_kinds
        )

    def _slice(self, decoding: bool) -> Slice:
        return Slice(
            profile=self.server,
            mbs=self._groups[0] * (self.generation.beam_width if decoding else 1),
            tp=self.layout.tp,
            element_bytes=ELEMENT_BYTES[self.job.precision],
            flash_attention=self.job.flash_attention,
        )

    def _at_prefill(self, kind: int) -> Layer:
        length = self.generation.input_len if kind in self._encoder_kinds else self._prompt
        return tuple(block.at_length(length) for block in self.model.distinct_layers[kind])

    def _layer(self, kind: int, part: Slice, decoding: bool) -> list[Operation]:
        if decoding and kind in self._encoder_kinds:
            return []
        operations = []
        for block in self.model.distinct_layers[kind] if decoding else self._at_prefill(kind):
            plain = self._decoding(block, part) if decoding else _operations((block,), part, block.length)
            operations += with_stored_weights(block, plain, self.stored)
        return operations

    def _decoding(self, block: Block, part: Slice) -> list[Operation]:
        """A block's operations for one decoded token, with its cache at the size that it has halfway through."""
        size = block.cache_bytes(part, self._prompt + self.generation.output_len / 2)
        is_cross = isinstance(block, Attention) and bool(block.memory_length)
        if isinstance(block, Attention) and is_cross:  # its keys are already cached, and one head is the fewest allowed
            block = replace(block, memory_length=None, kv_heads=1)
        if not size:
            return _operations((block,), part, 1)
        around = [step for step in _operations((block,), part, 1) if not is_attention(step)]
        rewriting = 2 * (self.generation.beam_width > 1 and not is_cross) + isinstance(block, Recurrent)
        return [*around, Pointwise(size, (1 / self.server.cache_speed + rewriting, 0), (3, 0))]

    def _head(self, part: Slice) -> list[Operation]:
        """Only a sequence's last token needs logits."""
        head = self.model.head
        logits = part.mbs * head.vocab
        return [
            *_operations(self.model.before_head, part, 1),
            Matmul(part.mbs, head.rows(part), head.hidden, role="head"),
            *[Exchange("tp", logits * part.element_bytes, ("all_gather",), ())] * (part.tp > 1),
            Pointwise(logits * self._bytes_per_logit(part), (2, 0), (2 if self.generation.is_greedy else 8, 0)),
        ]

    def _bytes_per_logit(self, part: Slice) -> float:
        return part.element_bytes * (1 + (part.tp > 1)) + (0 if self.generation.is_greedy else 4 * _LOGIT_COPIES)

    def _time(self, operations: Sequence[Operation], part: Slice) -> Time:
        forward = self._kernels.passes(operations, part).forward
        exchanges = sum(len(operation.forward) for operation in operations if isinstance(operation, Exchange))
        forward.tp_traffic += exchanges * self.server.wait_us_per_collective * 1e-6
        host = self._kernels.waiting_for_host(forward.device, forward.launching)
        return Time(forward.matmul, forward.attention, forward.pointwise, host=host, tp_traffic=forward.tp_traffic)

    def _send(self, size: float) -> Time:
        if self.layout.pp == 1:
            return Time()
        seconds = Fabric(self.job.hardware, self.server).send(size, self.layout.pp, self.layout.tp)
        return Time(pp_traffic=seconds + self.server.host_us_per_send * 1e-6)


def weight_bytes(model: Model, stage: Stage, part: Slice, stored: Quantization | None) -> float:
    blocks = [(count, block) for kind, count in _kinds(stage) for block in model.distinct_layers[kind]]
    saved = sum(count * bytes_saved(block, part, stored) for count, block in blocks)
    blocks += [(stage.first, block) for block in (model.embedding, *model.after_embedding)]
    blocks += [(stage.last, block) for block in (*model.before_head, model.head)]
    shared = model.tied_embeddings * (stage.pp == 1) * model.head.shared_parameters(part)
    return (sum(count * block.parameters(part) for count, block in blocks) - shared) * part.element_bytes - saved


def working_bytes(block: Block, part: Slice) -> float:
    """A block's memory in a forward pass, which is about what it would save for a backward pass."""
    return block.saved_bytes(part) + _STREAM_COPIES * block.residual_bytes(part)


def _operations(blocks: Iterable[Block], part: Slice, length: int) -> list[Operation]:
    resized = (_with_experts_in_use(block.at_length(length), part) for block in blocks)
    return [operation for block in resized for operation in block.operations(part)]


def _with_experts_in_use(block: Block, part: Slice) -> Block:
    """Keeps only the experts that the tokens are expected to visit, since the other weights are not read."""
    if not isinstance(block, Experts):
        return block
    unvisited = (1 - block.per_token / block.count) ** part.tokens(block.length)
    return replace(block, count=round(block.count * (1 - unvisited)))


def is_attention(operation: Operation) -> bool:
    return isinstance(operation, FlashAttention) or (isinstance(operation, Matmul) and operation.role == "attention")


def _kinds(stage: Stage) -> Iterable[tuple[int, int]]:
    """Each kind of layer in the stage, with its count."""
    return Counter(stage.chunks[0]).items()
