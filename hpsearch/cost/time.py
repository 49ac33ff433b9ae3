"""Estimates an optimizer step's time: the micro-batches, the pipeline around them, and the final update."""

from hpsearch.core.estimate import Time
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.operations import Collective
from hpsearch.core.profile import Profile
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.cost.collectives import Fabric
from hpsearch.cost.kernels import Kernels
from hpsearch.cost.memory import gradient_bytes, stage_expert_parameters, stage_parameters, zero_shards
from hpsearch.cost.pieces import Piece, Pieces
from hpsearch.cost.schedules import bubble_share
from hpsearch.cost.stages import Stage, Stages

_BACKWARD_SHARE = 2 / 3  # the backward pass's fraction of a micro-batch's time


class StepClock:
    def __init__(self, job: Job, profile: Profile, kernels: Kernels) -> None:
        self._job, self._profile, self._kernels = job, profile, kernels
        self._fabric = Fabric(job.hardware, profile)

    def step(self, layout: Layout, pieces: Pieces, cut: Stages, stage: Stage | None = None) -> Time:
        """The step's time on one stage, by default the slowest. Its bubble is all the time that it waits for others."""
        micro_batches, stages = layout.micro_batches(self._job.global_batch_size), cut.distinct
        mean_chunk = sum(n * pieces.layers[kind][0].seconds for kind, _, n in cut.whole.tally()) / len(cut.whole.chunks)
        exchange = self.exchange(layout, pieces, mean_chunk)

        def sending(stage: Stage) -> float:
            return (2 * layout.vp - stage.first - stage.last) * exchange

        def busy(stage: Stage) -> float:
            """Seconds for one micro-batch, forward and backward."""
            return _work(layout, pieces, stage) + sending(stage)

        paces = list(map(busy, stages))
        slowest = stages[paces.index(pace := max(paces))]
        stage, idle = (stage, pace - busy(stage)) if stage else (slowest, 0.0)
        # Beside the slowest stage's own work, one chunk of every other stage must run to fill and drain the pipeline.
        ends = (not slowest.first) * pieces.embedding.seconds + (not slowest.last) * pieces.head.seconds
        others = _work(layout, pieces, cut.whole) + 2 * (len(layout.stage_layers) - 1) * exchange - pace - ends
        waiting = others / layout.vp + ends + micro_batches * idle if layout.pp > 1 else 0.0
        if layout.vp > 1:  # it fills and drains a round of pp micro-batches at a time, at the pace of the longest chunk
            longer_by = max(map(pieces.seconds, cut.distinct_chunks)) - mean_chunk
            waiting += (layout.pp - 1) * (longer_by + ends)
        if layout.schedule:
            layer = pieces.layers[-1][layout.act_ckpt_layers > 0].time
            waiting -= (1 - bubble_share(layout, micro_batches, layer)) * others / layout.vp

        work = [0.0] * len(Time._fields)
        for count, piece in _contents(layout, pieces, stage):
            if count:
                work = [total + micro_batches * count * part for total, part in zip(work, piece.time, strict=True)]
        dp_traffic, optimizer = self.updating(layout, pieces, cut, pace)
        return Time(*work)._replace(
            pp_traffic=micro_batches * sending(stage) + self._tying(layout, pieces),
            dp_traffic=dp_traffic,
            bubble=waiting,
            optimizer=optimizer,
        )

    def updating(self, layout: Layout, pieces: Pieces, cut: Stages, pace: float) -> tuple[float, float]:
        """The seconds of data-parallel communication and of the optimizer. A slower `pace` hides more communication."""
        micro_batches = layout.micro_batches(self._job.global_batch_size)
        sizes = [stage_parameters(self._job, pieces, stage) for stage in cut.distinct]
        largest = cut.distinct[sizes.index(parameters := max(sizes))]
        updated = parameters / zero_shards(layout, pieces, largest, parameters) * (not self._job.adapters_only)
        # ZeRO 2 copies gradients out after every micro-batch, and ZeRO 3 also casts the weights each time.
        handlings = 1 + (micro_batches - 1) * max(layout.zero_stage - 1, 0) / 2
        optimizer = updated * pieces.updating + handlings * parameters * pieces.handling
        optimizer += largest.layers * self._profile.host_us_per_step * 1e-6
        experts = stage_expert_parameters(pieces, largest) if layout.ep > 1 or layout.etp else 0.0
        return self._data_parallel(layout, parameters, experts, largest.layers + 1, pace, micro_batches), optimizer

    def exchange(self, layout: Layout, pieces: Pieces, mean_chunk: float) -> float:
        """Seconds that a stage loses to swapping one micro-batch and one gradient with a neighbour."""
        if layout.pp == 1:
            return 0.0
        profile, stride = self._profile, layout.world_size // layout.pp
        transfer = self._fabric.send(pieces.boundary, layout.pp, stride)
        if profile.splits_sends and not layout.sequence_parallel:
            transfer = self._fabric.send(pieces.boundary / layout.tp, layout.pp, stride)
            transfer += self._fabric.collective("all_gather", pieces.boundary, layout.tp, 1)
        # Every TP rank has a handshake of its own, and the stage's next collective waits for them all.
        handshakes = layout.tp * profile.host_us_per_send * 1e-6
        return self._kernels.exposed(transfer, mean_chunk / 2, profile.pp_overlap) + handshakes

    def _tying(self, layout: Layout, pieces: Pieces) -> float:
        table = pieces.table if self._job.model.tied_embeddings else pieces.borrowed_table
        if layout.pp == 1 or layout.is_v_shaped or not table:
            return 0.0
        size = table * gradient_bytes(self._job, self._profile)
        return self._fabric.send(size, layout.pp, layout.world_size // layout.pp)

    def _data_parallel(
        self, layout: Layout, parameters: float, experts: float, units: int, busy: float, micro_batches: int
    ) -> float:
        """The exposed data-parallel time. Reductions overlap with backward, and weight gathers with forward."""
        replicas, copies, profile = layout.dp * layout.cp, layout.zero_copies, self._profile
        overlap = max(profile.dp_overlap, layout.dp_overlap * profile.dp_overlap_when_on)
        if layout.pp > 1 and not self._profile.dp_overlaps_pipeline:
            overlap = 0
        exposed = self._kernels.exposed
        if replicas == 1:
            return 0.0
        element = ELEMENT_BYTES[self._job.precision]
        stated = self._job.numerics.gradient_precision
        gradient = ELEMENT_BYTES[stated] if stated else 4 if profile.reduces_in_fp32 else element
        if layout.dp_overlap:  # without it, the gradients' precision is already part of a fitted overlap
            gradient = gradient_bytes(self._job, profile)
        if self._job.adapters_only and layout.zero_stage < 3:
            return 0.0

        def collective(kind: Collective, width: int) -> float:
            """The time of a collective within a ZeRO group. Experts have fewer replicas, which are further apart."""
            return sum(self._fabric.collective(kind, count * width, n, apart, units) for count, n, apart in groups)

        groups = [(parameters - experts, replicas // copies, layout.tp)]
        groups += [(experts, layout.expert_replicas // copies, layout.expert_tp * layout.ep)] * bool(experts)
        across = sum(  # each shard's gradients are then summed over the groups
            self._fabric.collective("all_reduce", count / ranks * gradient, copies, ranks * stride, units)
            for count, ranks, stride in groups
        )

        # An interleaved chunk is done with its last pp micro-batches while the chunks before it still work.
        window = busy * (1 if layout.vp == 1 else layout.pp * (layout.vp - 1) / layout.vp)
        # Nothing overlaps with the last unit's gradients, or with the first unit's weights.
        overlap *= 1 - 1 / (units + 1)
        forward, backward = window * (1 - _BACKWARD_SHARE), window * _BACKWARD_SHARE
        if layout.zero_stage == 0:
            return exposed(collective("all_reduce", gradient), backward, overlap)
        reduce, gather = collective("reduce_scatter", gradient), collective("all_gather", element)
        if layout.zero_stage == 3:
            reduce += gather
            if self._job.adapters_only:
                reduce, across = gather, 0.0
        gathers, reductions = (micro_batches if layout.zero_stage >= least else 1 for least in (3, 2))
        earlier = gathers * exposed(gather, forward, overlap) + (reductions - 1) * exposed(reduce, backward, overlap)
        return earlier + exposed(reduce + across, backward, overlap)


def _work(layout: Layout, pieces: Pieces, stage: Stage) -> float:
    return sum(count * piece.seconds for count, piece in _contents(layout, pieces, stage))


def _contents(layout: Layout, pieces: Pieces, stage: Stage) -> list[tuple[int, Piece]]:
    layers = [(count, pieces.layers[kind][marked]) for kind, marked, count in stage.tally(layout.act_ckpt_layers)]
    return [(stage.first, pieces.embedding), *layers, (stage.last, pieces.head)]
