"""Estimates the peak memory of one pipeline stage during a step.

Memory changes linearly while a backward pass moves down the layers, so the peak is at one of a few moments: the loss,
the head, the final norm, the top layer, the bottom layer, the embedding, or the end of the step.
"""

from collections.abc import Iterator
from operator import mul
from typing import NamedTuple

from hpsearch.core.estimate import Memory
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.options import LAYER_GRAPHS
from hpsearch.core.profile import Profile
from hpsearch.core.units import ELEMENT_BYTES, GIB, unquantized
from hpsearch.cost.pieces import Pieces
from hpsearch.cost.schedules import chunks_in_flight
from hpsearch.cost.stages import Stage

# Besides activations, a layer's CUDA graph keeps its input, its output and their gradients for each micro-batch.
_GRAPH_BOUNDARIES, _GRAPH_POOL_BYTES = 2, GIB

# Bytes of weights, gradients, activations, logits and buffers. A plain tuple is faster, and a plan makes a million.
_Moment = tuple[float, float, float, float, float]


class _Backward(NamedTuple):
    """The state in which one backward pass runs."""

    activations: float  # of every micro-batch in flight when it starts
    has_gradients: float  # the fraction of parameters with a gradient, from an earlier micro-batch or in a buffer
    reduces: bool = False  # it copies each finished FSDP unit's gradients into a buffer, and reduces that buffer
    frees_weights: bool = False
    starts_at_loss: bool = True  # true on the last stage, except for its earlier chunks


def gradient_bytes(job: Job, profile: Profile) -> int:
    if job.adapters_only:
        return 0
    if stated := job.numerics.gradient_precision:
        return ELEMENT_BYTES[stated]
    return 4 if unquantized(job.precision) in profile.fp32_gradients else ELEMENT_BYTES[job.precision]


def stage_parameters(job: Job, pieces: Pieces, stage: Stage) -> float:
    """A stage's parameters on one rank, before ZeRO shards them."""
    shared = pieces.table if stage.first and stage.last and job.model.tied_embeddings else 0
    ends = stage.first * pieces.embedding.parameters + stage.last * pieces.head.parameters
    return pieces.of_stage(stage)[0] + ends - shared + pieces.borrowed_table * (stage.last and not stage.first)


def stage_expert_parameters(pieces: Pieces, stage: Stage) -> float:
    return pieces.of_stage(stage)[1] + stage.last * pieces.head.expert_parameters


def zero_shards(layout: Layout, pieces: Pieces, stage: Stage, parameters: float) -> float:
    """The mean number of shards that ZeRO splits a stage's parameters into. Experts have fewer replicas."""
    if not layout.zero_stage:
        return 1
    replicas = layout.dp * layout.cp
    if layout.expert_replicas == replicas or not parameters:
        return replicas / layout.zero_copies
    share = stage_expert_parameters(pieces, stage) / parameters
    return replicas / layout.zero_copies / (1 + (replicas / layout.expert_replicas - 1) * share)


def stage_memory(job: Job, profile: Profile, layout: Layout, pieces: Pieces, stage: Stage) -> Memory:
    rank = _Rank(job, profile, layout, pieces, stage)
    weights, gradients, activations, logits, buffers = max(rank.moments(), key=sum)
    device = job.hardware.device
    slack = (activations + logits + buffers) * profile.fragmentation if device.kind == "cuda" else 0
    return Memory(weights, gradients, rank.optimizer, activations, logits, buffers, slack, device.context_gib * GIB)


def reserved_bytes(job: Job, profile: Profile, memory: Memory) -> float:
    """The memory that the allocator will report as reserved. It caches more than it needs while the GPU has room."""
    lasting = memory.weights + memory.gradients + memory.optimizer
    cache = lasting * profile.allocator_cache_of_state + (memory.allocated - lasting) * profile.allocator_cache
    room = max(job.hardware.device.memory_bytes - memory.total, 0)
    return memory.allocated + memory.slack + min(cache, room)


def lasting_bytes(job: Job, profile: Profile, layout: Layout, pieces: Pieces, stage: Stage) -> float:
    """The bytes that a stage holds at the start of every backward pass, apart from activations."""
    parameters = stage_parameters(job, pieces, stage)
    shards, zero = zero_shards(layout, pieces, stage, parameters), layout.zero_stage
    gradient = gradient_bytes(job, profile) / (shards if zero >= 2 else 1) if profile.gradient_buffers else 0
    weight = ELEMENT_BYTES[job.precision] * (zero < 3) + profile.spare_bytes
    return parameters * (_optimizer_bytes(job, profile, layout) / shards + weight + gradient)


def _optimizer_bytes(job: Job, profile: Profile, layout: Layout) -> int:
    """The optimizer's bytes per parameter, including any master weight."""
    if job.adapters_only:
        return 0
    moments = 2 * ELEMENT_BYTES[job.numerics.optimizer_precision or "fp32"]
    is_halved = profile.half_master_weights or job.numerics.is_precision_aware
    if is_halved and unquantized(job.precision) == "bf16" and layout.zero_stage < 3 and _is_sharded(layout):
        return 2 + moments
    # Under ZeRO 3, only a shard of master weights persists, so even fp32 training has one.
    has_master = ELEMENT_BYTES[job.precision] < 4 or profile.always_copies_weights or layout.zero_stage == 3
    return 4 * has_master + moments


def _is_sharded(layout: Layout) -> bool:
    return layout.zero_stage > 0 or not layout.has_replicas


class _Rank:
    def __init__(self, job: Job, profile: Profile, layout: Layout, pieces: Pieces, stage: Stage) -> None:
        self.profile, self.layout, self.pieces, self.stage = profile, layout, pieces, stage
        self.tied = job.model.tied_embeddings
        self.element, self.gradient = ELEMENT_BYTES[job.precision], gradient_bytes(job, profile)
        self.micro_batches = layout.micro_batches(job.global_batch_size)
        self.all_forward_first = profile.gpipe_when_short and not layout.schedule and self.micro_batches < layout.pp
        self.parameters = stage_parameters(job, pieces, stage)
        self.shards = zero_shards(layout, pieces, stage, self.parameters)
        self.optimizer = self.parameters / self.shards * _optimizer_bytes(job, profile, layout)
        # A pipeline keeps a chunk's output until its gradient arrives.
        output = pieces.boundary if layout.pp > 1 and not profile.frees_stage_outputs else 0
        self.saved = [pieces.saved(chunk, layout.act_ckpt_layers) + output for chunk in stage.chunk_counts]
        self.spare = self.parameters * profile.spare_bytes + pieces.constant * (stage.layers > 0)
        self.widens_gradients = profile.widens_gradients and not (job.numerics.is_precision_aware or job.adapters_only)
        if layout.cuda_graphs:
            self.spare += _GRAPH_POOL_BYTES
            kept = _GRAPH_BOUNDARIES * pieces.boundary * (layout.cuda_graphs == LAYER_GRAPHS)
            self.saved = [size + kept * len(chunk) for size, chunk in zip(self.saved, stage.chunk_counts, strict=True)]
        if "accumulation" in profile.fused:  # autograd still wants a gradient, so a dummy of each shape is kept
            self.spare += pieces.largest_without_experts * self.element

    def moments(self) -> Iterator[_Moment]:
        for backward in self._backward_passes():
            yield from self._moments_of(backward)
        yield self._end_of_step()

    def _backward_passes(self) -> list[_Backward]:
        """The backward passes in which memory can peak."""
        layout, count = self.layout, self.micro_batches
        activations = self._activations(count)
        if self.profile.gradient_buffers:
            return [_Backward(activations, has_gradients=True, reduces=layout.zero_stage >= 2)]
        if layout.pp > 1:  # a pipeline reduces gradients after its last backward pass
            if layout.vp > 1 and count == layout.pp:  # in a single round, gradients appear only as activations go
                stage, pieces = self.stage, self.pieces
                top = pieces.parameters(stage.chunks[-1]) + stage.last * pieces.head.parameters
                bottom = (count - 1) * self.saved[0]
                return [
                    _Backward(activations, top / (self.parameters or 1)),
                    _Backward(bottom, 1, starts_at_loss=False),
                ]
            if count > 2 * layout.pp:
                return [_Backward(activations, has_gradients=True)]
            later = [_Backward(self._activations(count - 1), has_gradients=True)] if count > 1 else []
            return [_Backward(activations, has_gradients=False), *later]
        last = _Backward(activations, has_gradients=count > 1, reduces=True, frees_weights=True)
        if count == 1 or layout.zero_stage == 3:
            return [last]
        return [_Backward(activations, has_gradients=count > 2, reduces=layout.zero_stage == 2), last]

    def _activations(self, micro_batches: int) -> float:
        layout, stage = self.layout, self.stage
        entry = stage.first * min(micro_batches, layout.pp) * self.pieces.embedding.saved
        if self.all_forward_first:
            return micro_batches * (self.saved[0] + stage.last * self.pieces.head.saved) + entry
        if layout.schedule:
            mean = sum(map(mul, stage.chunk_counts.values(), self.saved)) / layout.vp
            return entry + mean * chunks_in_flight(layout, micro_batches)
        moments = stage.in_flight(min(micro_batches, 4 * layout.pp))
        waiting = max([sum(map(mul, waiting, self.saved)) for waiting in moments])
        return entry + waiting + self._overlapping(micro_batches)

    def _overlapping(self, micro_batches: int) -> float:
        """The extra activations of EP overlap, whose forward pass runs one chunk or one layer ahead."""
        if not self.layout.ep_overlap or micro_batches == 1:
            return 0
        return max(self.saved) if self.layout.pp > 1 else max(plain.saved for plain, _ in self.pieces.layers)

    def _moments_of(self, backward: _Backward) -> Iterator[_Moment]:
        pieces, stage, layout = self.pieces, self.stage, self.layout
        element, table, run = self.element, pieces.table, stage.chunks[-1]
        unit = pieces.layers[run[-1]][0].parameters if run else pieces.largest_layer
        gathers = layout.zero_stage == 3
        reduced = self.gradient / self.shards  # bytes per parameter once a unit is reduced
        summed = reduced if layout.zero_stage >= 2 else self.gradient
        before, after = summed * backward.has_gradients, reduced if backward.reduces else summed
        sending = 4 * backward.reduces  # a unit's buffer lasts until the next unit is done

        def state(done: float, gathered: float) -> tuple[float, float]:
            """The bytes of weights and gradients once the backward pass has finished `done` parameters."""
            held = gathered if gathers else self.parameters - done * backward.frees_weights
            return held * element + self.spare, done * after + (self.parameters - done) * before

        activations, done, lingering = backward.activations, 0.0, 0.0
        # A tied embedding table is one FSDP unit, which is not finished until the embedding's backward pass.
        shared = table if self.tied and (stage.last or (stage.first and layout.vp == 1)) else 0
        if stage.last and backward.starts_at_loss:
            head = pieces.head
            # However uneven the chunks are, the loss has `pp` micro-batches of each earlier chunk waiting, and its own.
            own = self.saved[list(stage.chunk_counts).index(run)]
            earlier = layout.pp * (sum(map(mul, stage.chunk_counts.values(), self.saved)) - own)
            at_loss = earlier + own + stage.first * pieces.embedding.saved
            if layout.schedule:
                at_loss = activations
            if self.all_forward_first:
                at_loss = activations = activations - head.saved
            # Under ZeRO 3, if the head is not its own unit, the top layer has already been prefetched.
            yield *state(0, table + unit * self.tied), at_loss, head.saved + pieces.loss_scratch, 0
            gradient_of_logits = head.saved - pieces.logits * (self.profile.loss_saved_bytes - element)
            yield *state(0, table + unit), at_loss, gradient_of_logits, table * element + pieces.gathered
            if self.tied:
                lingering = table * element
            else:
                done, lingering = table, table * sending
                yield *state(done, unit), at_loss, 0, lingering + table * self._while_reducing(backward, after)
            yield *state(done, shared + unit), at_loss, 0, lingering + pieces.before_head

        if layers := len(run):
            checkpointed = layout.act_ckpt_layers
            top, bottom = pieces.layers[run[-1]][checkpointed >= layers], pieces.layers[run[0]][checkpointed > 0]
            yield *state(done, shared + 2 * unit), activations, 0, lingering + top.scratch
            lingering = lingering if self.tied else 0
            finishing = lingering + unit * (sending + self._while_reducing(backward, after)) + pieces.boundary
            yield *state(done + unit, shared + unit), activations - top.saved, 0, finishing
            if layers > 1:
                second = pieces.layers[run[-2]][checkpointed >= layers - 1]
                below = lingering + unit * sending + second.scratch
                yield *state(done + unit, shared + 2 * unit), activations - top.saved, 0, below
            for kind, marked, _ in stage.tally(checkpointed):
                if kind != run[-1]:  # the topmost layer of another kind may need more room than those above it did
                    above = run[::-1].index(kind) if kind in run else 0
                    freed = pieces.saved(run, checkpointed) - pieces.saved(run[: layers - above], checkpointed)
                    other = pieces.layers[kind][checkpointed >= layers - above if above else marked]
                    reached = state(done + pieces.parameters(run[layers - above :]), shared + 2 * other.parameters)
                    yield *reached, activations - freed, 0, lingering + unit * sending + other.scratch
            activations -= pieces.saved(run, checkpointed)
            done += pieces.parameters(run)
            unit = bottom.parameters
            last_layer = lingering + unit * sending * (layers > 1) + bottom.scratch
            yield (
                *state(done - unit, shared + unit + table * (not self.tied)),
                activations + bottom.saved,
                0,
                last_layer,
            )
            yield *state(done, shared), activations, 0, finishing

        if stage.first:
            # The two gradients of a tied table are added into a third.
            looking_up = pieces.embedding.scratch + 2 * lingering + unit * sending
            yield *state(done, table), activations, 0, looking_up
            done += pieces.embedding.parameters
            yield *state(done, 0), activations, 0, table * (sending + self._while_reducing(backward, after))

    def _while_reducing(self, backward: _Backward, after: float) -> float:
        """The bytes per parameter that a unit briefly needs in addition to its buffer and its finished gradients."""
        if self.profile.gradient_buffers:
            return 0
        if not backward.has_gradients:
            return max(self.element - after, 0) if backward.reduces else self.element * (self.element < 4)
        if self.layout.zero_stage >= 2:
            return max(self.element, after)
        return self.gradient - after if backward.reduces else self.element

    def _end_of_step(self) -> _Moment:
        layout, pieces, profile = self.layout, self.pieces, self.profile
        weights = self.parameters * self.element * (layout.zero_stage < 3) + self.spare
        gradients = self.parameters * self.gradient / (self.shards if layout.zero_stage >= 2 else 1)
        updating = self.parameters / self.shards * (4 if self.gradient < 4 and self.widens_gradients else 0)
        if profile.gradient_buffers:
            return weights, gradients, 0, 0, updating
        if layout.pp == 1:
            return self.spare, self.parameters * self.gradient / self.shards, 0, 0, updating
        # A pipeline's units are reduced one by one: each frees its weights, and copies its gradients into a buffer.
        copy, table = 4 - self.element, pieces.table * (self.stage.first or self.stage.last)
        shard = 4 / self.shards if self.shards > 1 else 0
        return weights, gradients, 0, 0, max(updating, pieces.largest_layer * copy, table * (copy + shard))
