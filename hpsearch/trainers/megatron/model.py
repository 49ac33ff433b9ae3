"""Writes a job's model as Megatron-LM's arguments."""

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Version
from hpsearch.core.units import unquantized
from hpsearch.models.blocks import LatentAttention
from hpsearch.trainers import mcore
from hpsearch.trainers.megatron import flags, support
from hpsearch.trainers.merging import Values, changed_job, differing

_SHAPE_IF_GIVEN = ("kv-channels", "num-experts", "moe-router-topk")
_PRECISIONS = ("fp4-format", "fp8-format", "bf16", "fp16")
_QUANTIZED: dict[str, Values] = {
    "fp8": {"fp8-format": "hybrid"},
    "mxfp8": {"fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
    "nvfp4": {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
}
_PATTERNS = ("hybrid-layer-pattern", "hybrid-override-pattern")


def arguments(job: Job, theirs: Values, release: Version, has_command: bool) -> dict[str, object]:
    """Returns the arguments to set in the user's command, which may have none of its own."""
    return _flags_to_add(job, theirs, release, has_command) | _shape(job, theirs)


def pattern(job: Job, layout: Layout, theirs: Values) -> Values:
    """Our layer pattern replaces the user's, since it holds the stages. Their multi-token prediction is kept."""
    ours, slash, further = mcore.stage_pattern(job.model, layout).partition("/")
    if own := _pattern_of(theirs):
        _, slash, further = own.partition("/")
    return dict.fromkeys(_PATTERNS) | {_PATTERNS[0]: ours + slash + further}


def warnings(job: Job, theirs: Values, stated: Version | None, has_command: bool) -> list[str]:
    model, shape, release = job.model, _shape(job, theirs), stated or support.release_for(job.model, None)
    said = changed_job(theirs, {name: value or "none" for name, value in shape.items()})
    unsaid = _flags_to_add(job, theirs, release, has_command)
    if unsaid.get("swiglu") and model.num_decoder_layers:
        said.append(
            f"Megatron gates its MLP with SiLU, and this {model.family} model uses a different activation there."
        )
    given = {name: value for name, value in unsaid.items() if value} | dict(theirs)
    if own := _pattern_of(theirs):
        given = {"mtp-num-layers": own.count("/")} | given
        whole = mcore.stage_pattern(model, Layout(stage_layers=(model.total_layers,))).partition("/")[0]
        said += changed_job({"pattern": own.partition("/")[0].replace("|", "")}, {"pattern": whole}) * mcore.is_hybrid(
            model
        )
    if has_command and (missing := support.gaps(model, release)):
        said.append(f"Megatron {mcore.no_settings_for(model, missing)}. Your command must build them.")
    else:
        said += mcore.departures(model) + support.warnings(model, stated) + flags.differences(model, release, given)
    precision = next((name.removesuffix("-format") for name in _PRECISIONS if name in given), "fp32")
    precision = "mxfp8" if given.get("fp8-recipe") == "mxfp8" else precision.replace("fp4", "nvfp4")
    kv_heads = model.num_heads  # Megatron ignores the number of groups without this switch
    if "group-query-attention" in given:
        kv_heads = model.num_kv_heads if "num-query-groups" in given else 1
    found = given | {"num-query-groups": kv_heads, "precision": precision}
    assumed = {"num-query-groups": model.num_kv_heads, "vocab-size": model.vocab_size, "precision": job.precision}
    return said + differing(found, assumed)


def has_biases(job: Job, theirs: Values, release: Version) -> bool:
    """Returns whether the model that the user's command builds has biases in its linear layers."""
    gets_ours = not _describes_own_model(job, theirs, release, has_command=True)
    return not ("disable-bias-linear" in theirs or (gets_ours and not mcore.blocks_of(job.model).mlp.bias))


def is_in_fp32(job: Job, theirs: Values, release: Version) -> bool:
    """Returns whether the user's command trains in fp32, whatever precision the search is for."""
    halves = {"bf16", "fp16"}  # checked first for speed: the rules call this for every layout
    return halves.isdisjoint(theirs) and halves.isdisjoint(_flags_to_add(job, theirs, release, has_command=True))


def _pattern_of(theirs: Values) -> str:
    return next((str(theirs[name]) for name in _PATTERNS if name in theirs), "")


def _describes_own_model(job: Job, theirs: Values, release: Version, has_command: bool) -> bool:
    return "hidden-size" in theirs or (has_command and bool(support.gaps(job.model, release)))


def _flags_to_add(job: Job, theirs: Values, release: Version, has_command: bool) -> dict[str, object]:
    """Returns the model flags to add. A command that describes its own model keeps Megatron's defaults for the rest."""
    described = {**_architecture(job), **flags.flags(job.model, release)}
    if _describes_own_model(job, theirs, release, has_command):
        described = {"max-position-embeddings": described["max-position-embeddings"]}
    taken = {*theirs, *((*_PRECISIONS, "fp8-recipe", "fp4-recipe") if theirs.keys() & _PRECISIONS else ())}
    taken |= {"mtp-num-layers"} if _pattern_of(theirs) else set()
    return {name: value for name, value in described.items() if name not in taken}


def _shape(job: Job, theirs: Values) -> dict[str, object]:
    """Returns the sizes that the layout's rules depend on, which therefore replace the user's."""
    model, described = job.model, _architecture(job)
    shape: dict[str, object] = {"num-layers": model.num_layers, "seq-length": model.seq_length}
    if model.num_decoder_layers:
        shape = {
            "encoder-num-layers": model.num_layers,
            "decoder-num-layers": model.num_decoder_layers,
            "encoder-seq-length": model.seq_length,
            "decoder-seq-length": model.decoder_seq_length,
        }
    # Megatron refuses a size that is given under both of its names.
    shape = dict.fromkeys(("num-layers", "seq-length", "encoder-num-layers", "encoder-seq-length")) | shape
    shape |= {
        "hidden-size": model.hidden_size,
        **({"ffn-hidden-size": dense.width} if (dense := mcore.blocks_of(model).dense) else {}),
        **({"moe-ffn-hidden-size": model.ffn_hidden_size} if model.num_experts else {}),
        "num-attention-heads": model.num_heads,
        "global-batch-size": job.global_batch_size,
    }
    shape |= {name: described[name] for name in _SHAPE_IF_GIVEN if name in theirs}
    if model.num_experts:
        shape |= {"num-experts": model.num_experts, "moe-router-topk": model.experts_per_token}
    if "num-query-groups" in theirs:
        shape["num-query-groups"] = model.num_kv_heads
    if (longest := str(theirs.get("max-position-embeddings"))).isdigit() and int(longest) < max(model.lengths):
        shape["max-position-embeddings"] = max(model.lengths)
    return shape


def _architecture(job: Job) -> Values:
    model, blocks = job.model, mcore.blocks_of(job.model)
    norm, attention, mlp, window = blocks.norm, blocks.attention, blocks.mlp, blocks.window
    grouped, is_squared = model.num_kv_heads < model.num_heads, mlp.activation == "relu2" and not mlp.gated
    has_grouped_kernels = job.hardware.device.flash_attention  # Megatron refuses them on GPUs before Ampere
    return {
        "max-position-embeddings": max(model.max_positions or 0, *model.lengths),
        "kv-channels": attention.value_dim if isinstance(attention, LatentAttention) else model.head_dim or None,
        "group-query-attention": grouped,
        "num-query-groups": model.num_kv_heads if grouped else None,
        "normalization": "RMSNorm" if norm.rms else "LayerNorm",
        "norm-epsilon": norm.eps,
        "position-embedding-type": _positions(job),
        "rotary-base": int(attention.rope_theta) if attention.rope_theta else None,
        "window-size": window and f"{window - 1},0",
        "swiglu": mlp.gated and not mlp.clamp,
        "quick-geglu": mlp.clamp is not None,
        "squared-relu": is_squared,
        # Outside the grouped kernels, the fused activation would clamp its inputs before it adds their bias.
        "no-bias-gelu-fusion": mlp.bias and (is_squared or (mlp.clamp is not None and not has_grouped_kernels)),
        "disable-bias-linear": not mlp.bias,
        "add-qkv-bias": attention.qkv_bias and not mlp.bias,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "hidden-dropout": None if mlp.dropout else 0.0,
        "attention-dropout": None if attention.dropout else 0.0,
        "bert-no-binary-head": mcore.kind_of(model) == "bert",
        "num-experts": model.num_experts or None,
        "moe-router-topk": model.experts_per_token or None,
        "bf16": unquantized(job.precision) == "bf16",
        "fp16": job.precision == "fp16",
        **_QUANTIZED.get(job.precision, {}),
    }


def _positions(job: Job) -> str:
    attention = mcore.blocks_of(job.model).attention
    if attention.position_bias:
        return "relative"
    return "rope" if attention.rotary else "learned_absolute" if job.model.embedding.positions else "none"
