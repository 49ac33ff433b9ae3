"""How a quantised checkpoint changes a model's blocks: the size of their matrices, and how TP may split them."""

from collections.abc import Iterable
from dataclasses import replace

from hpsearch.core.block import Block
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.operations import Matmul, Operation, Slice
from hpsearch.core.profile import Profile
from hpsearch.core.quantization import Part, Quantization
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.models.blocks import Attention, Mlp

# The projections are not fused here, since each one has its own scales.
_UNFUSED = Profile(name="unfused", fused=frozenset({"experts"}))


def with_stored_weights(block: Block, operations: Iterable[Operation], stored: Quantization | None) -> list[Operation]:
    """A block's operations, with each matmul reading its weights at their quantised size."""
    return [
        replace(one, weight_bytes=stored.bits / 8)
        if stored and isinstance(one, Matmul) and _part_of(block, one) in stored.parts
        else one
        for one in operations
    ]


def bytes_saved(block: Block, part: Slice, stored: Quantization | None) -> float:
    """The bytes that quantisation saves in a block, compared with weights in the precision of the activations."""
    if not stored:
        return 0
    products = (one for one in with_stored_weights(block, block.operations(part), stored) if isinstance(one, Matmul))
    return sum(
        one.batch * one.k * one.n * (part.element_bytes - one.weight_bytes) for one in products if one.weight_bytes
    )


def model_bytes(job: Job, stored: Quantization | None) -> float:
    """The size of all the model's weights as they are served."""
    model, whole = job.model, Slice(profile=_UNFUSED, element_bytes=ELEMENT_BYTES[job.precision])
    saved = [sum(bytes_saved(block, whole, stored) for block in layer) for layer in model.distinct_layers]
    return model.num_parameters * whole.element_bytes - sum(saved[kind] for kind in model.layer_kinds)


def group_refusal(model: Model, layout: Layout, stored: Quantization | None) -> str | None:
    if not stored:
        return None
    tp = layout.tp
    for block in dict.fromkeys(block for layer in model.distinct_layers for block in layer):
        # A recurrent block projects to a few gates too, which no checkpoint quantises.
        outputs, inputs = stored.group if isinstance(block, Attention | Mlp) else (1, stored.group[1])
        for whole, split in zip(_matrices(block, 1), _matrices(block, tp), strict=True):
            if whole.role == "experts" and layout.ep == tp * layout.dp:  # then no expert is split
                continue
            for size, share, group in ((whole.n, split.n, outputs), (whole.k, split.k, inputs)):
                if share != size and round(share) % group:
                    cut = f"{share:,.0f} of a matrix's {size:,.0f} channels"
                    return f"TP {tp} gives a rank {cut}, which splits one of {stored.method}'s groups of {group}"
    return None


def _matrices(block: Block, tp: int) -> list[Matmul]:
    operations = block.operations(Slice(profile=_UNFUSED, tp=tp))
    return [one for one in operations if isinstance(one, Matmul) and _part_of(block, one)]


def _part_of(block: Block, product: Matmul) -> Part | None:
    if product.role == "layer":
        return "mlp" if isinstance(block, Mlp) else "attention"
    return "experts" if product.role == "experts" else None
