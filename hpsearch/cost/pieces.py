"""The cost of a model's pieces (embedding, each kind of layer, head) for one rank's slice of one micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial

from hpsearch.core.estimate import Time
from hpsearch.core.knobs import Knobs
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.operations import Matmul, Operation, Pointwise, Scope, Slice
from hpsearch.core.options import FULL_GRAPH
from hpsearch.core.trial import PieceTimes
from hpsearch.cost.kernels import Kernels, Passes
from hpsearch.cost.stages import Kinds, Stage
from hpsearch.models.blocks import Block, Mlp

# Blocks see a knob only if Slice has a field of the same name.
OF_A_SLICE = tuple(one.name for one in fields(Layout) if one.name in {own.name for own in fields(Slice)})


@dataclass(frozen=True)
class Piece:
    """One piece of a model. Its time is computed lazily, since most slices are ruled out by their memory."""

    parameters: float
    expert_parameters: float  # the part of `parameters` that is in experts
    saved: float
    scratch: float
    passes: Callable[[], Passes]  # without overlaps and CUDA graphs
    timing: Callable[[Passes], Time]

    @cached_property
    def time(self) -> Time:
        """The time for forward and backward together."""
        return self.timing(self.passes())

    @cached_property
    def seconds(self) -> float:
        return sum(self.time)


@dataclass(frozen=True)
class Pieces:
    embedding: Piece
    layers: tuple[tuple[Piece, Piece], ...]  # each kind, plain and checkpointed
    head: Piece
    table: float  # parameters of the head's table, which a tied embedding shares
    logits: float
    boundary: float  # bytes that pass from stage to stage
    passing: tuple[float, ...]  # for each kind of layer, the part of `boundary` that is not its input
    gathered: float  # the bytes of the head's input, gathered over the whole sequence
    constant: float  # bytes that all layers share
    loss_scratch: float
    before_head: float  # the backward pass's peak for the blocks between the top layer and the head
    borrowed_table: float  # embedding parameters that multi-token prediction copies to the last stage
    updating: float  # seconds for the optimizer to update one parameter
    handling: float = 0.0  # measured seconds to cast one parameter and copy its gradient; estimates include this
    _saved: dict[tuple[Kinds, int], float] = field(default_factory=dict, init=False, compare=False)
    _per_stage: dict[Stage, tuple[float, float]] = field(default_factory=dict, init=False, compare=False)

    def of_stage(self, stage: Stage) -> tuple[float, float]:
        """The parameters of the stage's layers, and the part of them that is in experts."""
        if stage not in self._per_stage:
            layers = [(count, self.layers[kind][0]) for kind, _, count in stage.tally()]
            self._per_stage[stage] = (
                sum(count * layer.parameters for count, layer in layers),
                sum(count * layer.expert_parameters for count, layer in layers),
            )
        return self._per_stage[stage]

    def parameters(self, run: Kinds) -> float:
        return sum(run.count(kind) * plain.parameters for kind, (plain, _) in enumerate(self.layers))

    def seconds(self, run: Kinds) -> float:
        return sum(run.count(kind) * plain.seconds for kind, (plain, _) in enumerate(self.layers))

    @cached_property
    def largest_layer(self) -> float:
        """The parameter count of the largest layer."""
        return max(plain.parameters for plain, _ in self.layers)

    @cached_property
    def largest_without_experts(self) -> float:
        return max(plain.parameters - plain.expert_parameters for plain, _ in self.layers)

    def saved(self, run: Kinds, checkpointed: int) -> float:
        """The activations that a run of layers saves when the first `checkpointed` of them are checkpointed."""
        if (size := self._saved.get((run, checkpointed))) is None:
            passing = self.passing[run[0]] if run else 0
            marked, rest = run[:checkpointed], run[checkpointed:]
            size = self._saved[run, checkpointed] = passing + sum(
                marked.count(kind) * recomputed.saved + rest.count(kind) * plain.saved
                for kind, (plain, recomputed) in enumerate(self.layers)
            )
        return size


def pieces_of(model: Model, part: Slice, kernels: Kernels, gradient_bytes: int, trained_share: float) -> Pieces:
    def pieces(blocks: Sequence[Block], is_end: bool = False) -> Iterator[Piece]:
        """Yields the piece without checkpointing, and then with it."""
        parameters = sum(block.parameters(part) for block in blocks)
        experts = sum(block.expert_parameters(part) for block in blocks)

        def operations() -> list[Operation]:
            return [operation for block in blocks for operation in block.operations(part)]

        @cache
        def plain() -> Passes:
            accumulation = _accumulation(parameters * trained_share, len(blocks), part, gradient_bytes)
            return kernels.untuned([*[Scope(FULL_GRAPH)] * is_end, *operations(), accumulation], part)

        @cache
        def checkpointed() -> Passes:
            stops_early = part.profile.recompute_stops_early and type(blocks[-1]) is Mlp
            again = kernels.untuned(_before_the_last_product(operations()), part) if stops_early else plain()
            return replace(plain(), recomputed=again.forward, is_whole=True)

        saved, scratch = _saved_and_scratch(blocks, part)
        yield Piece(parameters, experts, saved, scratch, plain, timing)
        yield Piece(parameters, experts, blocks[0].residual_bytes(part), saved + scratch, checkpointed, timing)

    timing = partial(_itemized, kernels, Knobs())
    prediction = model.prediction if part.profile.multi_token_prediction else ()
    boundary, before_head = model.embedding.residual_bytes(part), [*model.before_head, *prediction]
    return Pieces(
        embedding=next(pieces([model.embedding, *model.after_embedding], is_end=True)),
        layers=tuple((plain, checkpointed) for plain, checkpointed in map(pieces, model.distinct_layers)),
        head=next(pieces([*before_head, model.head], is_end=True)),
        table=model.head.shared_parameters(part),
        logits=model.head.logits(part),
        boundary=boundary,
        passing=tuple(boundary - layer[0].residual_bytes(part) for layer in model.distinct_layers),
        constant=max(block.constant_bytes(part) for layer in model.distinct_layers for block in layer),
        loss_scratch=model.head.scratch_bytes(part),
        before_head=sum(_saved_and_scratch(before_head, part)),
        borrowed_table=model.embedding.parameters(part) if prediction and not model.tied_embeddings else 0,
        updating=kernels.streaming(part.profile.optimizer_traffic_bytes),
        gathered=model.head.gathered_bytes(part),
    )


def as_tuned(pieces: Pieces, kernels: Kernels, knobs: Knobs) -> Pieces:
    """Applies overlaps and CUDA graphs, which change the pieces' time but not their work."""
    timing = partial(_itemized, kernels, knobs)

    def tuned(piece: Piece) -> Piece:
        return Piece(piece.parameters, piece.expert_parameters, piece.saved, piece.scratch, piece.passes, timing)

    layers = tuple((tuned(plain), tuned(checkpointed)) for plain, checkpointed in pieces.layers)
    return replace(pieces, embedding=tuned(pieces.embedding), layers=layers, head=tuned(pieces.head))


def as_timed(pieces: Pieces, times: PieceTimes) -> Pieces:
    """Replaces the estimated computation with a single-GPU profile's times. Communication is still estimated."""

    def piece(modelled: Piece, seconds: float) -> Piece:
        traffic = {name: part for name, part in modelled.time._asdict().items() if name.endswith("_traffic")}
        factor = seconds / (modelled.seconds - sum(traffic.values()))
        time = Time(*(part * factor for part in modelled.time))._replace(**traffic)
        return replace(modelled, timing=lambda passes: time)

    # The first release timed only one kind if layers differed only in free settings, such as their RoPE base.
    first = [(times.layer, times.checkpointed_layer)]
    layers = zip(pieces.layers, first + (list(times.other_layers) or first * (len(pieces.layers) - 1)), strict=True)
    return replace(
        pieces,
        embedding=piece(pieces.embedding, times.embedding),
        layers=tuple((piece(kind[0], seconds[0]), piece(kind[1], seconds[1])) for kind, seconds in layers),
        head=piece(pieces.head, times.head),
        updating=times.update_per_parameter,
        handling=times.handling_per_parameter,
    )


def _accumulation(parameters: float, blocks: int, part: Slice, gradient_bytes: int) -> Pointwise:
    """The work of accumulating a micro-batch's gradients. When fused into the matmul, it only reads the sum."""
    if "accumulation" in part.profile.fused:
        return Pointwise(parameters, passes=(0, gradient_bytes), kernels=(0, blocks))
    return Pointwise(parameters, passes=(0, part.element_bytes + 2 * gradient_bytes), kernels=(0, 3 * blocks))


def _saved_and_scratch(blocks: Sequence[Block], part: Slice) -> tuple[float, float]:
    """The blocks' saved and temporary bytes. Backward frees each block's activations, making room for the next."""
    most = held = 0.0
    saved = [block.saved_bytes(part) for block in blocks]
    for block, size in zip(reversed(blocks), reversed(saved), strict=True):
        most = max(most, held + block.scratch_bytes(part))
        if "accumulation" not in part.profile.fused:
            held += block.parameters(part) * part.element_bytes  # its gradients, until the layer is done
        most = max(most, held + block.residual_bytes(part))
        held -= size
    return sum(saved), most


def _before_the_last_product(operations: list[Operation]) -> list[Operation]:
    """Drops an MLP's last matmul, whose output is not saved. This does not hold if a norm or router weights follow."""
    last_product = max(index for index, operation in enumerate(operations) if isinstance(operation, Matmul))
    return operations[:last_product]


def _itemized(kernels: Kernels, knobs: Knobs, untuned: Passes) -> Time:
    passes = kernels.tuned(untuned, knobs)
    forward, backward, recomputed = passes.forward, passes.backward, passes.recomputed
    return Time(
        matmul=forward.matmul + backward.matmul,
        attention=forward.attention + backward.attention,
        pointwise=forward.pointwise + backward.pointwise,
        recompute=recomputed.compute,
        host=kernels.host_seconds(passes),
        tp_traffic=forward.tp_traffic + backward.tp_traffic + recomputed.tp_traffic,
        cp_traffic=forward.cp_traffic + backward.cp_traffic + recomputed.cp_traffic,
        ep_traffic=forward.ep_traffic + backward.ep_traffic + recomputed.ep_traffic,
    )
