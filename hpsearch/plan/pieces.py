"""The cost of a model's three pieces (embedding, layer, head) for one rank's slice of one micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpsearch.core.estimate import Time
from hpsearch.core.trial import PieceTimes
from hpsearch.models.architecture import Architecture
from hpsearch.models.blocks import Block
from hpsearch.models.operations import Matmul, Operation, Pointwise, Slice
from hpsearch.plan.kernels import Kernels, Pass


@dataclass(frozen=True)
class Piece:
    parameters: float
    saved: float
    scratch: float
    time: Time  # forward and backward
    seconds: float


@dataclass(frozen=True)
class Pieces:
    embedding: Piece
    layer: Piece
    checkpointed_layer: Piece
    head: Piece
    table: float  # parameters of the head's table, which a tied embedding shares
    logits: float
    boundary: float  # bytes that pass from layer to layer
    gathered: float  # the same, with the whole sequence
    loss_scratch: float
    updating: float  # seconds for the optimizer to update one parameter
    handling: float = 0.0  # and to cast it for use and copy its gradient out; modelled, that is in the trainer's speeds


def pieces_of(architecture: Architecture, part: Slice, kernels: Kernels, gradient_bytes: int) -> Pieces:
    def piece(blocks: Sequence[Block], checkpointed: bool = False) -> Piece:
        parameters = sum(block.parameters(part) for block in blocks)
        operations = [operation for block in blocks for operation in block.operations(part)]
        accumulation = _accumulation(parameters, len(blocks), part, gradient_bytes)
        forward, backward, recomputed = kernels.passes([*operations, accumulation], part)
        saved, scratch = sum(block.saved_bytes(part) for block in blocks), _scratch(blocks, part)
        if checkpointed:
            recomputed, _, _ = kernels.passes(_needed_again(operations, part), part)
            saved, scratch = blocks[0].residual_bytes(part), saved + scratch
        time = _itemized(kernels, forward, backward, recomputed)
        return Piece(parameters, saved, scratch, time, sum(time))

    return Pieces(
        embedding=piece([architecture.embedding]),
        layer=piece(architecture.layer),
        checkpointed_layer=piece(architecture.layer, checkpointed=True),
        head=piece([*architecture.before_head, architecture.head]),
        table=architecture.head.parameters(part),
        logits=architecture.head.logits(part),
        boundary=architecture.layer[0].residual_bytes(part),
        loss_scratch=architecture.head.scratch_bytes(part),
        updating=kernels.streaming(part.trainer.optimizer_traffic_bytes),
        gathered=architecture.head.gathered_bytes(part),
    )


def as_timed(pieces: Pieces, times: PieceTimes) -> Pieces:
    """With the computation that a slice measured in place of the modelled one. Communication stays modelled."""

    def piece(modelled: Piece, seconds: float) -> Piece:
        traffic = {"tp_traffic": modelled.time.tp_traffic, "cp_traffic": modelled.time.cp_traffic}
        factor = seconds / (modelled.seconds - sum(traffic.values()))
        time = Time(*(part * factor for part in modelled.time))._replace(**traffic)
        return replace(modelled, time=time, seconds=sum(time))

    return replace(
        pieces,
        embedding=piece(pieces.embedding, times.embedding),
        layer=piece(pieces.layer, times.layer),
        checkpointed_layer=piece(pieces.checkpointed_layer, times.checkpointed_layer),
        head=piece(pieces.head, times.head),
        updating=times.update_per_parameter,
        handling=times.handling_per_parameter,
    )


def _accumulation(parameters: float, blocks: int, part: Slice, gradient_bytes: int) -> Pointwise:
    """Adding a micro-batch's gradients to the sum. Fused into the product, it only has to read the sum."""
    if "accumulation" in part.trainer.fused:
        return Pointwise(parameters, passes=(0, gradient_bytes), kernels=(0, blocks))
    return Pointwise(parameters, passes=(0, part.element_bytes + 2 * gradient_bytes), kernels=(0, 3 * blocks))


def _scratch(blocks: Sequence[Block], part: Slice) -> float:
    """The backward pass frees what each block saved as it goes, which makes room for the scratch of the next."""
    most = held = 0.0
    for block in reversed(blocks):
        most = max(most, held + block.scratch_bytes(part))
        if "accumulation" not in part.trainer.fused:
            held += block.parameters(part) * part.element_bytes  # its gradients, until the layer is done
        most = max(most, held + block.residual_bytes(part))
        held -= block.saved_bytes(part)
    return most


def _needed_again(operations: list[Operation], part: Slice) -> list[Operation]:
    if not part.trainer.recompute_stops_early:
        return operations
    last_product = max(index for index, operation in enumerate(operations) if isinstance(operation, Matmul))
    return operations[:last_product]


def _itemized(kernels: Kernels, forward: Pass, backward: Pass, recomputed: Pass) -> Time:
    device = forward.device + backward.device + recomputed.device
    launching = forward.launching + backward.launching + recomputed.launching
    return Time(
        matmul=forward.matmul + backward.matmul,
        attention=forward.attention + backward.attention,
        pointwise=forward.pointwise + backward.pointwise,
        recompute=recomputed.compute,
        host=kernels.waiting_for_host(device, launching),
        tp_traffic=forward.tp_traffic + backward.tp_traffic + recomputed.tp_traffic,
        cp_traffic=forward.cp_traffic + backward.cp_traffic + recomputed.cp_traffic,
    )
