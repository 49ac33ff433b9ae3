"""Megatron-LM's command line."""

from hpsearch.core.job import Job, ModelSpec
from hpsearch.exports import mcore
from hpsearch.exports.merging import Values, changed_job, differing, merge_options, option_values, split_command
from hpsearch.exports.script import FURTHER_ARGUMENTS, Script
from hpsearch.exports.target import Run, Target

# Other ways to set what the layout sets.
_RIVALS = (
    "recompute-.*|checkpoint-activations|distribute-saved-activations|num-layers-per-virtual-pipeline-stage"
    "|decoder-(first|last)-pipeline-num-layers|account-for-.*-in-pipeline-split|hierarchical-context-parallel-sizes"
    "|microbatch-group-size-per-virtual-pipeline-stage|use-torch-fsdp2|use-megatron-fsdp|use-custom-fsdp"
    "|data-parallel-sharding-strategy|num-distributed-optimizer-instances|eval-micro-batch-size|encoder-seq-length"
)
_SHAPE_IF_GIVEN = ("kv-channels", "num-experts", "moe-router-topk")
_NOT_IN_A_TRIAL = (
    "(no-)?save.*|load|pretrained-checkpoint|(async|non-persistent|ckpt|wandb|tensorboard|exit|profile).*|finetune"
    "|use-checkpoint-args|use-mp-args-from-checkpoint-args|train-samples|lr-(decay|warmup|wsd-decay)-(samples|iters)"
    "|rampup-batch-size|step-batch-size-schedule|full-validation|log-progress"
)
_DATA = ".*data-path|.*data-args-path|data-cache-path"


def _render(run: Run) -> Script:
    job, layout, command = run.job, run.layout, split_command(run.recipe.command)
    kind, theirs = mcore.kind_of(job.model), option_values(command.arguments)
    program = command.program or (f"pretrain_{kind}.py",)
    described = _architecture(job)
    shape = {**_shape(job), **{name: described[name] for name in _SHAPE_IF_GIVEN if name in theirs}}
    if "num-query-groups" in theirs:
        shape["num-query-groups"] = job.model.num_kv_heads
    if (longest := theirs.get("max-position-embeddings", "")).isdigit() and int(longest) < job.model.seq_length:
        shape["max-position-embeddings"] = job.model.seq_length
    arguments = command.arguments or merge_options([], described)
    arguments = merge_options(arguments, {**shape, **_layout(run, is_theirs=bool(command.arguments))}, _RIVALS)
    if run.trial:
        mock = kind == "gpt"  # the other scripts have no mock data, and read the user's
        arguments = merge_options(arguments, _trial(run, theirs, mock), _NOT_IN_A_TRIAL + f"|{_DATA}" * mock)
    warnings = changed_job(theirs, {name: value or "none" for name, value in shape.items()})
    if command.arguments:  # what their command leaves unsaid, Megatron decides
        model = job.model
        precision = next((name for name in ("fp8-format", "bf16", "fp16") if name in theirs), "fp32")
        found = (
            {"num-query-groups": model.num_heads, "num-experts": 0} | theirs | {"precision": precision[:4].strip("-")}
        )
        assumed = {
            "num-query-groups": model.num_kv_heads,
            "num-experts": model.num_experts,
            "vocab-size": model.vocab_size,
        }
        warnings += differing(found, {name: value for name, value in assumed.items() if name not in shape})
        warnings += differing(found, {"precision": job.precision})
    warnings += mcore.padding_warnings(job.model, layout)
    if command.arguments and "rampup-batch-size" in theirs:
        warnings.append(
            f"every batch of --rampup-batch-size must be a multiple of DP x MBS = {layout.dp * layout.mbs}."
        )
    return Script(
        words=[*command.torchrun(job.hardware), *program, *arguments, FURTHER_ARGUMENTS],
        environment=mcore.environment(layout),
        directory=None if command.program else run.recipe.path,
        usage="" if command.program else "Add your data, tokenizer, learning rate and checkpoint arguments to it.",
        warnings=warnings,
    )


def _shape(job: Job) -> Values:
    model = job.model
    stacks = {"num-layers": model.num_layers, "seq-length": model.seq_length}
    if model.num_decoder_layers:
        stacks = {
            "encoder-num-layers": model.num_layers,
            "decoder-num-layers": model.num_decoder_layers,
            "encoder-seq-length": model.seq_length,
            "decoder-seq-length": model.decoder_seq_length,
        }
    return stacks | {
        "hidden-size": model.hidden_size,
        "moe-ffn-hidden-size" if model.num_experts else "ffn-hidden-size": model.ffn_hidden_size,
        "num-attention-heads": model.num_heads,
        "global-batch-size": job.global_batch_size,
    }


def _architecture(job: Job) -> Values:
    model, (norm, attention, mlp) = job.model, mcore.blocks_of(job.model)
    grouped, window = model.num_kv_heads < model.num_heads, model.window_of(0)
    return {
        "max-position-embeddings": model.max_positions or model.seq_length,
        "kv-channels": model.head_dim,
        "group-query-attention": grouped,
        "num-query-groups": model.num_kv_heads if grouped else None,
        "normalization": "RMSNorm" if norm.rms else "LayerNorm",
        "norm-epsilon": model.norm_eps,
        "position-embedding-type": _positions(model),
        "rotary-base": int(model.rope_theta) if model.rope_theta else None,
        "window-size": window and f"{window - 1},0",
        "swiglu": mlp.gated,
        "disable-bias-linear": not mlp.bias,
        "add-qkv-bias": attention.qkv_bias and not mlp.bias,
        "qk-layernorm": attention.head_norm is not None,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "hidden-dropout": None if mlp.dropout else 0.0,
        "attention-dropout": None if attention.dropout else 0.0,
        "bert-no-binary-head": mcore.kind_of(model) == "bert",
        "num-experts": model.num_experts or None,
        "moe-router-topk": model.experts_per_token or None,
        "moe-grouped-gemm": bool(model.num_experts),
        "moe-token-dispatcher-type": "alltoall" if model.num_experts else None,
        "bf16": job.precision in ("bf16", "fp8"),
        "fp16": job.precision == "fp16",
        "fp8-format": "hybrid" if job.precision == "fp8" else None,
    }


def _positions(model: ModelSpec) -> str:
    return (
        "relative"
        if model.position_buckets
        else "rope"
        if mcore.blocks_of(model).attention.rotary
        else "learned_absolute"
    )


def _layout(run: Run, is_theirs: bool) -> Values:
    layout, stages, sharded = run.layout, mcore.stage_layout(run.layout), mcore.shards_optimizer(run.layout)
    values: dict[str, object] = {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "num-virtual-stages-per-pipeline-rank": layout.vp if layout.vp > 1 and not stages else None,
        "pipeline-model-parallel-layout": stages,
        "context-parallel-size": layout.cp,
        "expert-model-parallel-size": layout.ep,
        "expert-tensor-parallel-size": layout.tp if run.job.model.num_experts else None,
        "sequence-parallel": layout.sequence_parallel,
        "micro-batch-size": layout.mbs,
        "use-distributed-optimizer": sharded,
    }
    if layout.act_ckpt_layers:
        values |= {"recompute-granularity": "full", "recompute-method": "block"}
        values["recompute-num-layers"] = layout.act_ckpt_layers
    if not is_theirs:
        values |= {"overlap-grad-reduce": layout.dp * layout.cp > 1, "overlap-param-gather": layout.zero_stage == 1}
    needs = {  # options of theirs that Megatron refuses with some layouts
        "overlap-param-gather": sharded,
        "use-precision-aware-optimizer": sharded,
        "fp8-param-gather": sharded,
        "overlap-param-gather-with-optimizer-step": sharded and layout.vp > 1,
        "tp-comm-overlap": layout.sequence_parallel,
        "defer-embedding-wgrad-compute": layout.pp > 1,
        "no-overlap-p2p-communication": layout.vp == 1 or layout.pp > 2,
    }
    return values | {option: None for option, is_met in needs.items() if not is_met}


def _trial(run: Run, theirs: Values, mock: bool) -> Values:
    assert run.trial
    steps = {"train-iters": run.trial.steps, "log-interval": 1, "eval-iters": 0, "eval-interval": 10 * run.trial.steps}
    # NullTokenizer adds a word of its own.
    tokenizer = {"tokenizer-type": "NullTokenizer", "vocab-size": run.job.model.vocab_size - 1}
    return {
        **steps,
        "mock-data": mock,
        **({} if "tokenizer-type" in theirs else tokenizer),
        **({} if "lr" in theirs else {"lr": 1e-5}),
        **({} if "split" in theirs or not mock else {"split": "99,1,0"}),
    }


def _lacks(run: Run) -> str | None:
    if run.job.model.num_decoder_layers and run.layout.pp > 1:
        return "has no pipeline for an encoder with a decoder"
    return mcore.lacks(run)


TARGET = Target(
    name="Megatron-LM",
    version="core 0.16 or later",
    profile="megatron",
    render=_render,
    lacks=_lacks,
    lacks_job=mcore.lacks_job,
)
