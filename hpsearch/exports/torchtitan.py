"""torchtitan's TOML."""

from itertools import accumulate
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job, ModelSpec
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.exports.merging import changed_job, merge_options, option_values, split_command
from hpsearch.exports.script import FURTHER_ARGUMENTS, Script, beside_script
from hpsearch.exports.target import Run, Target, checkpoint_interval, lacks_axes, lacks_checkpoint_interval

_FILE = "torchtitan.toml"
# It builds only the shapes that it has names for: by family, layers, hidden size, FFN size and vocabulary.
_FLAVORS = {
    ("llama", 6, 256, 768, 2048): ("llama3", "debugmodel"),
    ("llama", 32, 4096, 14336, 128256): ("llama3", "8B"),
    ("llama", 80, 8192, 28672, 128256): ("llama3", "70B"),
    ("llama", 126, 16384, 53248, 128256): ("llama3", "405B"),
    ("qwen3", 28, 1024, 3072, 151936): ("qwen3", "0.6B"),
    ("qwen3", 28, 2048, 6144, 151936): ("qwen3", "1.7B"),
    ("qwen3", 36, 2560, 9728, 151936): ("qwen3", "4B"),
    ("qwen3", 36, 4096, 12288, 151936): ("qwen3", "8B"),
    ("qwen3", 40, 5120, 17408, 151936): ("qwen3", "14B"),
    ("qwen3", 64, 5120, 25600, 151936): ("qwen3", "32B"),
}


def _render(run: Run) -> Script:
    job, command, config = run.job, split_command(run.recipe.command), _read(run.recipe.config)
    in_file = {f"{name}.{key}": value for name, table in config.items() for key, value in table.items()}
    theirs = in_file | {name.replace("-", "_"): value for name, value in option_values(command.arguments).items()}
    fixed: dict[str, object] = {"training.global_batch_size": job.global_batch_size}
    fixed["training.seq_len"] = job.model.seq_length
    if flavor := _flavor(job.model):
        variant = str(theirs.get("model.flavor"))  # such as 8B_flex, which differs only in its attention kernel
        fixed |= {
            "model.name": flavor[0],
            "model.flavor": variant if variant.startswith(f"{flavor[1]}_") else flavor[1],
        }
    elif (named := (theirs.get("model.name", "llama3"), theirs.get("model.flavor", "debugmodel"))) in _FLAVORS.values():
        raise InputError(f"Your torchtitan config builds {' '.join(map(str, named))}, which is not the search's model.")
    ours = fixed | _layout(run) | _trial(run, theirs)
    for name, value in ours.items():
        section, key = name.split(".")
        table = config.setdefault(section, {})
        table.pop(key, None)
        table.update({} if value is None else {key: value})
    # An option on the command line would win over the file. A switch has a second name, which turns it off.
    rivals = dict.fromkeys([*ours, *(name.replace(".", ".no_") for name in ours)])
    arguments = merge_options(command.arguments, rivals | {"job.config_file": beside_script(_FILE)})
    program = command.program or ("-m", "torchtitan.train")
    return Script(
        words=[*command.torchrun(job.hardware), *program, *arguments, FURTHER_ARGUMENTS],
        files={_FILE: tomlkit.dumps(config)},
        directory=None if command.program else run.recipe.path,
        usage="" if run.recipe.config else "Add your --model.hf_assets_path, data, optimizer and checkpoint options.",
        warnings=changed_job(theirs, fixed),
    )


def _read(text: str | None) -> Any:
    try:
        config = tomlkit.parse(text or "")
    except TOMLKitError as error:
        raise InputError(f"production.config is not valid TOML: {error}.") from None
    if loose := [name for name, table in config.items() if not isinstance(table, dict)]:
        raise InputError(f"production.config is not allowed: {loose[0]} stands outside any [section].")
    return config


def _flavor(model: ModelSpec) -> tuple[str, str] | None:
    return _FLAVORS.get((model.family, model.num_layers, model.hidden_size, model.ffn_hidden_size, model.vocab_size))


def _layout(run: Run) -> dict[str, object]:
    layout, interval = run.layout, checkpoint_interval(run.layout) if run.layout.act_ckpt_layers else None
    sharded, pipelined = layout.zero_stage > 0, layout.pp > 1
    schedule = "Interleaved1F1B" if layout.vp > 1 else "1F1B" if run.micro_batches >= layout.pp else "GPipe"
    return {
        # A pipeline splits the local batch into micro-batches. Without one, it is the micro-batch.
        "training.local_batch_size": layout.mbs * (run.micro_batches if pipelined else 1),
        "training.mixed_precision_param": "float32" if run.job.precision == "fp32" else "bfloat16",
        "training.enable_cpu_offload": False,
        "parallelism.data_parallel_replicate_degree": 1 if sharded else layout.dp,
        "parallelism.data_parallel_shard_degree": layout.dp if sharded else 1,
        "parallelism.fsdp_reshard_after_forward": "always" if layout.zero_stage == 3 else "never",
        "parallelism.tensor_parallel_degree": layout.tp,
        "parallelism.context_parallel_degree": layout.cp,
        "parallelism.expert_parallel_degree": layout.ep,
        "parallelism.pipeline_parallel_degree": layout.pp,
        "parallelism.pipeline_parallel_schedule": schedule if pipelined else None,
        "parallelism.pipeline_parallel_microbatch_size": layout.mbs if pipelined else None,
        "parallelism.module_fqns_per_model_part": _modules_by_stage(layout) if pipelined else None,
        "parallelism.pipeline_parallel_layers_per_stage": None,
        "parallelism.pipeline_parallel_schedule_csv": None,
        "activation_checkpoint.mode": "none" if not interval else "full" if interval == 1 else "selective",
        "activation_checkpoint.selective_ac_option": str(interval) if interval and interval > 1 else None,
        **({"parallelism.enable_async_tensor_parallel": None} if layout.tp == 1 else {}),
    }


def _modules_by_stage(layout: Layout) -> list[list[str]]:
    spans = zip(accumulate(layout.stage_layers), layout.stage_layers, strict=True)
    stages = [[f"layers.{number}" for number in range(end - size, end)] for end, size in spans]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "output"]
    return stages


def _trial(run: Run, theirs: dict[str, object]) -> dict[str, object]:
    """Its checkout has a small data set and a tokenizer, which stand in where the user names none."""
    if not run.trial:
        return {}
    return {
        "job.dump_folder": str(run.trial.folder / "torchtitan"),
        "training.steps": run.trial.steps,
        "lr_scheduler.warmup_steps": 1,
        "metrics.log_freq": 1,
        "metrics.disable_color_printing": True,
        **dict.fromkeys(("metrics.enable_tensorboard", "metrics.enable_wandb", "profiling.enable_profiling"), False),
        **dict.fromkeys(("checkpoint.enable", "validation.enable"), False),
        **({} if "training.dataset" in theirs else {"training.dataset": "c4_test"}),
    }


def _lacks_job(job: Job, recipe: Recipe) -> str | None:
    if not (_flavor(job.model) or recipe.config or recipe.command):
        return "has no flavor of this shape, so it needs a production.config that names your own"
    if job.precision == "fp8" and not recipe.config:
        return "needs a production.config that sets up fp8"
    return "has no fp16" if job.precision == "fp16" else None


def _lacks(run: Run) -> str | None:
    model, layout = run.job.model, run.layout
    replicas, split = layout.dp * layout.cp, layout.tp * layout.pp * layout.cp > 1
    if model.num_kv_heads % layout.tp:
        return f"cannot copy {model.num_kv_heads} KV heads over TP {layout.tp}"
    if layout.tp > 1 and not layout.sequence_parallel:
        return "has no TP without sequence parallelism"
    if model.seq_length % (2 * layout.tp * layout.cp):
        return f"needs 2 x TP x CP to divide the sequence length {model.seq_length}"
    if replicas == 1 and split and run.job.precision != "fp32":
        return "turns mixed precision off under TP or PP when there is nothing to shard over"
    if layout.pp > 1 and model.tied_embeddings:
        return "cannot tie embeddings across a pipeline"
    if replicas > 1 and split and layout.zero_stage == 0:
        return "replicates only where DP is the only parallelism"
    if layout.zero_stage > 1 if layout.pp > 1 else layout.zero_stage == 1 and run.micro_batches > 1:
        return f"has no ZeRO stage {layout.zero_stage} {'with' if layout.pp > 1 else 'without'} a pipeline"
    return lacks_axes(layout, "ep") or lacks_checkpoint_interval(layout)


TARGET = Target(
    name="torchtitan",
    version="0.2.2",
    profile="torchtitan",
    render=_render,
    lacks=_lacks,
    lacks_job=_lacks_job,
    config_option="job.config-file",
)
