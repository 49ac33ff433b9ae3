"""What Megatron-LM, NeMo and Megatron-Bridge have in common, since all three stand on Megatron's core."""

import math
from typing import NamedTuple

from hpsearch.core.job import Job, ModelSpec
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.exports.target import Run, lacks_axes, lacks_even_stages
from hpsearch.models import architecture_of
from hpsearch.models.blocks import Attention, Mlp, Norm

_DESCRIBED = ("gpt3", "llama", "mistral", "mixtral", "qwen2", "qwen3", "bert", "t5", "mt5")
_VOCAB_MULTIPLE = 128


class Blocks(NamedTuple):
    norm: Norm
    attention: Attention
    mlp: Mlp


def blocks_of(model: ModelSpec) -> Blocks:
    layer = architecture_of(model).layers[0]
    return Blocks(
        next(block for block in layer if isinstance(block, Norm)),
        next(block for block in layer if isinstance(block, Attention)),
        next(block for block in layer if isinstance(block, Mlp)),
    )


def kind_of(model: ModelSpec) -> str:
    """Each has a training script of its own."""
    return "t5" if model.num_decoder_layers else "gpt" if blocks_of(model).attention.causal else "bert"


def lacks_job(job: Job, recipe: Recipe) -> str | None:
    model = job.model
    if not recipe.command and (model.family not in _DESCRIBED or model.full_attention_layers):
        return f"has no settings that describe this {model.family} model, so it needs your production.command"
    return None


def lacks(run: Run) -> str | None:
    layout, kind = run.layout, kind_of(run.job.model)
    if layout.zero_stage > 1:
        return f"has no ZeRO stage {layout.zero_stage}"
    if run.job.model.num_experts and layout.tp > 1 and not layout.sequence_parallel:
        return "needs sequence parallelism to train experts under TP"
    if kind == "gpt":
        return None
    return lacks_axes(layout, "cp", *(["vp"] if kind == "t5" else [])) or (
        lacks_even_stages(layout) if kind == "bert" else None
    )


def shards_optimizer(layout: Layout) -> bool:
    """With one replica it changes nothing, and it keeps the options that depend on it valid."""
    return layout.zero_stage == 1 or layout.dp * layout.cp == 1


def stage_layout(layout: Layout) -> str | None:
    """Megatron's spelling of an uneven split: E is the embedding, t a layer and L the loss."""
    if not lacks_even_stages(layout):
        return None
    return "E" + "|".join(f"t*{layers}" if layers else "" for layers in layout.stage_layers) + "L"


def environment(layout: Layout) -> dict[str, str]:
    """Megatron refuses TP or CP without this, before Blackwell."""
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if layout.tp * layout.cp > 1 else {}


def padded_vocabulary(model: ModelSpec, tp: int) -> int:
    return math.ceil(model.vocab_size / (_VOCAB_MULTIPLE * tp)) * _VOCAB_MULTIPLE * tp


def padding_warnings(model: ModelSpec, layout: Layout) -> list[str]:
    plain, padded = padded_vocabulary(model, 1), padded_vocabulary(model, layout.tp)
    if padded == plain:
        return []
    return [
        f"TP {layout.tp} pads the vocabulary to {padded} rows, where TP 1 has {plain}. "
        "A checkpoint from another TP then has another shape."
    ]
