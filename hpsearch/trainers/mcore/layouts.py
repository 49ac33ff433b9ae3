"""The layouts that megatron-core can run, and how they are written in its settings."""

import math
from itertools import accumulate, pairwise

from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.models.blocks import LatentAttention, Prediction
from hpsearch.trainers.base import Run
from hpsearch.trainers.limits import lacks_axes, lacks_even_stages
from hpsearch.trainers.mcore.parts import among, blocks_of, kind_of, letters

_VOCAB_MULTIPLE = 128


def lacks(run: Run) -> str | None:
    layout, kind = run.layout, kind_of(run.job.model)
    if run.job.model.num_experts and layout.tp > 1 and not layout.sequence_parallel:
        return "needs sequence parallelism to train experts under TP"
    if kind == "gpt":
        return _lacks_for_blocks(run.job.model, layout)
    return lacks_axes(layout, "cp", *(["vp"] if kind == "t5" else [])) or (
        lacks_even_stages(layout) if kind == "bert" else None
    )


def _lacks_for_blocks(model: Model, layout: Layout) -> str | None:
    blocks = blocks_of(model)
    if layout.expert_tp > 1 and blocks.experts and blocks.experts.bias:
        return "cannot split experts that have biases over TP"
    if layout.cp == 1:
        return None
    if blocks.attention.sinks and not _splits_heads(model, layout):
        return f"has CP for attention sinks only where TP x CP divides the {model.num_kv_heads} KV heads"
    groups = blocks.mamba.groups // layout.tp if blocks.mamba else 1
    if groups % layout.cp and layout.cp % groups:
        return f"needs one of CP {layout.cp} and a rank's {groups} Mamba groups to divide the other"
    return None


def shards_optimizer(layout: Layout) -> bool:
    """With one replica, sharding changes nothing, but it keeps the options that depend on it valid."""
    return layout.zero_stage > 0 or layout.dp * layout.cp == 1


def lacks_sharded_optimizer(layout: Layout) -> str | None:
    is_whole = layout.zero_stage == 0 and not shards_optimizer(layout)
    return "recipes shard the optimizer, which is ZeRO stage 1" if is_whole else None


def stage_layout(layout: Layout, prediction_layers: int = 0) -> str | None:
    """Writes an uneven split as Megatron does: E is the embedding, t a layer, m a multi-token layer, L the loss."""
    if not lacks_even_stages(layout):
        return None
    stages = "|".join(f"t*{layers}" if layers else "" for layers in layout.stage_layers)
    return f"E{stages}{'m' * prediction_layers}L"


def stage_pattern(model: Model, layout: Layout) -> str:
    """Writes a hybrid's layers as letters.

    Bars separate chunks, and a slash starts each multi-token prediction layer.
    """
    by_kind = [letters(layer) for layer in model.distinct_layers]
    whole, ends = "".join(by_kind[kind] for kind in model.layer_kinds), accumulate(layout.stage_layers, initial=0)
    further = (letters(block.layer) for block in among(model.prediction, Prediction))
    return "/".join(["|".join(whole[start:end] for start, end in pairwise(ends)), *further])


def cp_comm_type(model: Model, layout: Layout, asked: str = "p2p") -> str | None:
    """Returns the CP communication type to use instead of `asked`, if Transformer Engine cannot run that."""
    if layout.cp == 1:
        return None
    blocks = blocks_of(model)
    if blocks.attention.sinks:
        return "a2a" if asked != "a2a" else None
    if isinstance(blocks.attention, LatentAttention):  # only the ring takes values that are narrower than keys
        return "p2p" if "p2p" not in asked else None
    if asked == "all_gather" or (_splits_heads(model, layout) if asked == "a2a" else not blocks.window):
        return None
    return "all_gather" if blocks.window else "p2p"


def _splits_heads(model: Model, layout: Layout) -> bool:
    return max(model.num_kv_heads // layout.tp, 1) % layout.cp == 0


def padded_vocabulary(model: Model, tp: int) -> int:
    return math.ceil(model.vocab_size / (_VOCAB_MULTIPLE * tp)) * _VOCAB_MULTIPLE * tp


def padding_warnings(model: Model, layout: Layout) -> list[str]:
    plain, padded = padded_vocabulary(model, 1), padded_vocabulary(model, layout.tp)
    if padded == plain:
        return []
    return [
        f"TP {layout.tp} pads the vocabulary to {padded} rows, where TP 1 has {plain}. A checkpoint saved with a "
        "different TP may therefore have a different shape."
    ]
