"""Finds the parts of a model that megatron-core has no settings for."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import lru_cache

from hpsearch.core.identity import identity_of
from hpsearch.core.model import Layer, Model
from hpsearch.models.blocks import (
    Attention,
    Block,
    Embedding,
    Experts,
    GatedDeltaNet,
    Head,
    LatentAttention,
    Mamba2,
    Mlp,
    Norm,
    Prediction,
    Router,
    VisionTower,
)
from hpsearch.trainers.mcore import rope
from hpsearch.trainers.mcore.parts import Blocks, among, blocks_of, is_hybrid, kind_of

# The blocks of a layer in each of megatron-core's three models, and the blocks that can stand in for them.
_LAYERS: dict[str, list[tuple[type, ...]]] = {
    "gpt": [(Norm, Attention, Norm, Mlp)],
    "bert": [(Attention, Norm, Mlp, Norm)],
    "t5": [(Norm, Attention, Norm, Mlp), (Norm, Attention, Norm, Attention, Norm, Mlp)],
}
_STAND_INS: dict[type, type] = {Experts: Mlp, LatentAttention: Attention, GatedDeltaNet: Attention}

# The fields that megatron-core has settings for, or that do not affect learning. Any other, such as one added
# later, must be at its default.
_OF_ALL = "length hidden bias dropout"
_OF_HEADS = "heads kv_heads head_dim qkv_bias rotary rope_theta rope_scaling rotates_views has_flash_kernel"
_OF_MLPS = "width gated activation clamp"
_OF_SCANS = "heads head_dim groups state_dim conv_kernel scan_chunk"
_SETTINGS: dict[type, str] = {
    Embedding: "vocab positions max_positions",
    Head: "vocab",
    Norm: "rms eps saves_wide zero_centered",
    Attention: f"{_OF_HEADS} window head_norm output_gate sinks",
    LatentAttention: f"{_OF_HEADS} query_rank kv_rank value_dim latent_norm",
    Mlp: _OF_MLPS,
    Experts: f"{_OF_MLPS} count per_token router shared_width shared_gate latent",
    Router: "score normalized scale groups groups_per_token balancing_bias bias weighs_inputs in_fp32 balancing_loss",
    GatedDeltaNet: _OF_SCANS,
    Mamba2: f"{_OF_SCANS} conv_bias",
}
_OWN_SETTINGS = {"gpt": "", "bert": "causal", "t5": "causal memory_length position_bias input_scale"}
_NAMES = {
    "scale": "scaled embeddings",
    "position_offset": "an offset in its table of positions",
    "width": "embeddings of another width",
    "cap": "a soft cap on the logits",
    "capped": "a soft cap on attention scores",
    "score_scale": "a custom scale on attention scores",
    "chunk": "attention within chunks",
    "tunes_temperature": "attention temperature tuning",
    "norms_all_heads": "a QK norm over all heads at once",
    "shares_input": "attention in parallel with the MLP",
    "head_norm": "QK norm",
    "rope_theta": "RoPE base",
    "rope_scaling": "RoPE scaling",
}
_SILU = (None, "silu", "swish")


def is_described(model: Model) -> bool:
    """Returns whether megatron-core's settings describe the whole model, apart from its `departures`."""
    return not gaps(model)


@lru_cache(maxsize=64)
def gaps(model: Model) -> tuple[str, ...]:
    """Returns the parts that megatron-core's layers lack. Each completes "there is no setting for ..."."""
    if model.inspected:
        return ("its layers, which hpsearch knows only approximately",)
    found = [*_in_order(model), *_in_fields(model)]
    if kind_of(model) == "gpt":
        blocks = blocks_of(model)
        found += [*_at_ends(model), *_between_layers(model), *_in_biases(model), *_in_activation(blocks)]
        found += _in_routing(blocks.experts) if blocks.experts else ()
    return tuple(dict.fromkeys(found))


def no_settings_for(model: Model, missing: Sequence[str]) -> str:
    """Returns a phrase that completes "it ..."."""
    return f"has no settings for these parts of this {model.family} model ({'; '.join(missing)})"


def or_bridge(model: Model) -> str:
    """Returns a clause that offers Megatron-Bridge as a further way out, if it can build the model."""
    return ", or production.trainer=bridge" * is_built_by_bridge(model)


def is_built_by_bridge(model: Model) -> bool:
    """Megatron-Bridge has layers of its own for some families."""
    has_images = any(tower.images for tower in among(model.after_embedding, VisionTower))
    return model.family in ("gemma3", "minimax_m2") and not has_images


def departures(model: Model) -> list[str]:
    """Returns warnings for where megatron-core builds the same layers but not quite the same model."""
    blocks, said = blocks_of(model), []
    if any(not tower.images for tower in among(model.after_embedding, VisionTower)):
        said.append("the launch file trains the language model alone, on text, and leaves out the vision tower.")
    if blocks.attention.rotary and (scaling := blocks.attention.rope_scaling) and not rope.scaling(model):
        said.append(f"Megatron has no setting for this model's RoPE scaling ({scaling.kind}), so it is left out.")
    if (experts := blocks.experts) and (router := experts.router).groups > router.groups_per_token:
        theirs, ours = experts.per_token // router.groups_per_token, 2 if router.score == "sigmoid" else 1
        if theirs != ours:
            said.append(
                f"Megatron ranks groups of experts by their best {theirs} scores, "
                f"but this model ranks them by their best {ours}."
            )
    return said


def _in_order(model: Model) -> Iterator[str]:
    if is_hybrid(model):
        return
    for layer in model.distinct_layers:
        types: tuple[type, ...] = tuple(_STAND_INS.get(type(block), type(block)) for block in layer)
        if types not in _LAYERS[kind_of(model)]:
            yield "norms after attention and the MLP" if types[-1] is Norm else f"layers of {_listed(layer)}"


def _in_fields(model: Model) -> Iterator[str]:
    blocks = (model.embedding, *model.layer_blocks, model.head)
    for part in (*blocks, *(experts.router for experts in among(blocks, Experts))):
        known = f"{_OF_ALL} {_SETTINGS.get(type(part), '')} {_OWN_SETTINGS[kind_of(model)]}".split()
        unknown = [name for name in identity_of(part) if name not in known] if type(part) in _SETTINGS else []
        yield from (_NAMES.get(name, f"the {name} of its {type(part).__name__}") for name in unknown)


def _at_ends(model: Model) -> Iterator[str]:
    for block in model.after_embedding:
        if not isinstance(block, VisionTower):
            yield f"a {type(block).__name__} block after the embedding"
        elif block.images:
            yield "a vision tower"
    if model.before_head != (blocks_of(model).norm,):
        yield "a head with something other than one norm before it"
    if model.head.bias:
        yield "a bias on the logits"
    for further in among(model.prediction, Prediction):
        is_alike = (
            set(further.layer).issubset(model.layer_blocks) if is_hybrid(model) else further.layer == model.layers[-1]
        )
        if not is_alike:
            yield "multi-token prediction by a layer unlike its others"


def _between_layers(model: Model) -> Iterator[str]:
    """One config serves all layers. Only sliding windows and RoPE can be switched off in individual layers."""
    attentions, mlps = among(model.layer_blocks, Attention), among(model.layer_blocks, Mlp)
    alike: list[tuple[Sequence[Block], tuple[str, ...]]] = [
        (attentions, ("window", "rotary", "chunk", "tunes_temperature")),
        (among(model.layer_blocks, Norm), ("shares_input", "saves_wide")),
        ([mlp for mlp in mlps if not isinstance(mlp, Experts)], ()),
        *((among(model.layer_blocks, kind), ()) for kind in (Experts, GatedDeltaNet, Mamba2)),
    ]
    names = [name for blocks, free in alike for name in _differing(blocks) if name not in free]
    names += [name for name in _differing(mlps) if name in ("gated", "activation", "clamp", "bias")]
    names += [name for name in ("window", "rotary") if len({getattr(one, name) or 0 for one in attentions} - {0}) > 1]
    yield from (f"layers that differ in {_NAMES.get(name, name)}" for name in names)


def _in_biases(model: Model) -> Iterator[str]:
    """One switch gives a bias to every projection and router, and another to queries, keys and values alone."""
    blocks = blocks_of(model)
    attention, everywhere = blocks.attention, blocks.mlp.bias
    if isinstance(attention, LatentAttention) and attention.qkv_bias:
        yield "biases in latent attention"
    elif attention.head_dim and (attention.bias != everywhere or attention.qkv_bias < everywhere):
        yield "biases in only one of attention and the MLP"
    if (experts := blocks.experts) and experts.router.bias != everywhere:
        yield "biases in only one of the router and the experts"
    if experts and experts.shared_width and everywhere:
        yield "biases in shared experts"
    if (linear := blocks.linear) and linear.bias:
        yield "biases in Gated DeltaNet"
    if (mamba := blocks.mamba) and (mamba.bias, mamba.conv_bias, mamba.conv_kernel) != (False, True, 4):
        yield "a Mamba-2 with biases on its projections, or without a biased convolution of 4 tokens"


def _in_activation(blocks: Blocks) -> Iterator[str]:
    mlp, name = blocks.mlp, blocks.mlp.activation
    if mlp.clamp:
        if name != "quick_gelu" or blocks.dense:
            yield "a clamped activation other than that of gpt-oss"
    elif mlp.gated and name not in _SILU:
        yield f"an MLP gated by {name}"
    elif not mlp.gated and name and name != "relu2" and not name.startswith("gelu"):
        yield f"the activation {name}"


def _in_routing(experts: Experts) -> Iterator[str]:
    router, has_several = experts.router, experts.per_token > 1
    if router.normalized and not has_several:
        yield "one expert per token with a normalised weight"
    if router.score == "sigmoid" and has_several and not router.normalized:
        yield "sigmoid routing without normalised weights"
    if router.score != "sigmoid" and router.balancing_bias:
        yield "a balancing bias under softmax routing"
    if router.weighs_inputs and has_several:
        yield "weights on the inputs of several experts"


def _differing(blocks: Sequence[Block]) -> list[str]:
    names = dict.fromkeys(field.name for block in blocks for field in fields(block))
    return [name for name in names if len({getattr(block, name, None) for block in blocks}) > 1]


def _listed(layer: Layer) -> str:
    return " + ".join(type(block).__name__ for block in layer)
