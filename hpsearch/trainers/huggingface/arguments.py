"""The arguments of transformers' Trainer, which DeepSpeed and Accelerate are both launched with."""

import json
from collections.abc import Sequence

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.job import Job
from hpsearch.core.recipe import Recipe, Version
from hpsearch.core.units import DTYPE_NAMES, Precision
from hpsearch.models.transformer import shape_of
from hpsearch.trainers.base import Releases, Run
from hpsearch.trainers.limits import checkpoint_interval, lacks_axes, lacks_checkpoint_interval
from hpsearch.trainers.merging import Command, Values, changed_job, differing, merge_options, option_values, options_of
from hpsearch.trainers.script import FURTHER_ARGUMENTS

_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw_unfused": "adamw_torch",
    "adamw_8bit": "adamw_bnb_8bit",
    "paged_adamw_8bit": "paged_adamw_8bit",
    "paged_adamw_32bit": "paged_adamw_32bit",
    "adafactor": "adafactor",
    "lion": "lion_32bit",
    "rmsprop": "rmsprop",
}
_METHOD_OPTIONS = {"load-in-4bit": "qlora_4bit", "load-in-8bit": "qlora_8bit", "use-peft": "lora"}
_CONFLICTING = "(no-)?((gradient|activation)-checkpointing.*|bf16|fp16)|fsdp.*|deepspeed|parallelism-config"
_HAS_INTERVAL, _DROPS_OLD_NAMES = Version(5, 16), Version(6, 0)

RELEASES = Releases(
    package="transformers",
    known=(Version(4, 57), Version(5, 15), Version(5, 17), Version(5, 27)),
    of_checkout=lambda folder: None,
)


def values(run: Run) -> Values:
    layout, on_cpu = run.layout, run.job.hardware.device.kind == "cpu"
    return {
        "per_device_train_batch_size": layout.mbs,
        "per_device_eval_batch_size": layout.mbs,  # the default of 8 may not fit
        "gradient_accumulation_steps": run.micro_batches,
        "auto_find_batch_size": "false",
        "bf16": json.dumps(run.job.precision == "bf16"),
        "fp16": json.dumps(run.job.precision == "fp16"),
        **_checkpointing(run),
        "use_cpu": "true" if on_cpu else None,
        **_of_workload(run),
    }


def _checkpointing(run: Run) -> Values:
    """Every release before 6 accepts the old names.

    From 5.23 the new names override them, even from a --config file.
    """
    has_new_names = any(name.startswith("activation-checkpointing") for name, _ in run.recipe.filed_options)
    is_new = has_new_names or (run.recipe.version is not None and run.recipe.version >= _DROPS_OLD_NAMES)
    name = "activation_checkpointing" if is_new else "gradient_checkpointing"
    if not run.layout.act_ckpt_layers:
        return {name: "false"}
    interval = {"every_n_layers": checkpoint_interval(run.layout)} if _recomputes_some(run) else {}
    return {name: "true", f"{name}_kwargs": json.dumps(interval | {"use_reentrant": False})}


def _recomputes_some(run: Run) -> bool:
    return 0 < run.layout.act_ckpt_layers < run.job.model.total_layers


def program_with_arguments(run: Run, command: Command, more: Values) -> Sequence[str]:
    arguments = merge_options(command.arguments, {**values(run), **more}, _CONFLICTING)
    return [*command.program, *arguments, FURTHER_ARGUMENTS] if command.program else [FURTHER_ARGUMENTS, *arguments]


def usage(run: Run, command: Command) -> str:
    """Returns the launch file's usage note, which includes the assumptions that no Trainer argument can set."""
    lines = [] if command.program else ["Pass your Trainer script and its other arguments to this script."]
    if finetuning := run.job.finetuning:
        loaded = f"{finetuning.method[6]} bits" if finetuning.is_quantised else _loaded_as(run, finetuning)
        loaded += " without prepare_model_for_kbit_training" * finetuning.is_quantised
        adapters = f", adds {finetuning.adapters}" * (finetuning.method != "full")
        length = f"trains on sequences of at most {run.job.model.seq_length} tokens"
        lines.append(f"The search assumes that your script loads the model in {loaded}{adapters}, and {length}.")
    optimizer = f" and the optimizer to {finetuning.optimizer}" if finetuning else ""
    lines.append(f"These arguments set the global batch to {run.job.global_batch_size}{optimizer}.")
    if _recomputes_some(run):
        lines.append(
            f"Recomputing only every n-th layer needs transformers {_HAS_INTERVAL} or newer. An older release "
            "recomputes every layer. To search for an older release, set production.trainer and production.version."
        )
    return "\n".join(lines)


def _loaded_as(run: Run, finetuning: Finetuning) -> Precision:
    return "fp32" if finetuning.method == "full" and finetuning.master_weights else run.job.precision


def _of_workload(run: Run) -> Values:
    """Returns the workload's arguments. If the search was given no workload, the user's own arguments stay."""
    if not (finetuning := run.job.finetuning):
        return {}
    values: dict[str, object] = {"optim": _OPTIMIZERS[finetuning.optimizer], "ddp_find_unused_parameters": "false"}
    if finetuning.objective in ("sft", "dpo"):
        values["max_length"] = run.job.model.seq_length
    if finetuning.objective == "grpo":
        values |= {"num_generations": finetuning.num_generations, "max_completion_length": finetuning.max_new_tokens}
    return values


def _method_warnings(run: Run, theirs: dict[str, str]) -> list[str]:
    """Warns where the options of TRL's scripts disagree with the fine-tuning method of the search."""
    finetuning = run.job.finetuning or Finetuning()
    on = {name for name, value in theirs.items() if value.lower() != "false"}
    methods = [method for option, method in _METHOD_OPTIONS.items() if option in on]
    found = {"method": methods[0]} if methods else {}
    assumed: dict[str, object] = {"method": finetuning.method, "lora-r": finetuning.lora_rank}
    if run.job.finetuning and finetuning.method != "full":
        usual = shape_of(run.job.model).modules.usual_lora_targets or ("q_proj", "v_proj")
        targets = " ".join(sorted(finetuning.lora_targets or usual))
        assumed |= {"lora-target-modules": targets, "dtype": DTYPE_NAMES[_loaded_as(run, finetuning)]}
    return differing(theirs | found, assumed)


def _their_options(run: Run, command: Command) -> dict[str, str]:
    """Returns the user's options. The command's override those of the YAML file that it names."""
    several = {name: " ".join(sorted(words[1:])) for name, words in options_of(command.arguments) if words[2:]}
    return dict(run.recipe.filed_options) | option_values(command.arguments) | several


def warnings(run: Run, command: Command) -> list[str]:
    theirs = _their_options(run, command)
    fixed = {name.replace("_", "-"): value for name, value in _of_workload(run).items() if "ddp" not in name}
    narrow = [name for name in ("bf16", "fp16") if theirs.get(name, "false").lower() != "false"]
    return (
        changed_job(theirs | {"precision": narrow[0] if narrow else "auto"}, {"precision": run.job.precision} | fixed)
        + _batch_warnings(run, theirs)
        + _method_warnings(run, theirs)
    )


def _batch_warnings(run: Run, theirs: dict[str, str]) -> list[str]:
    """The Trainer has no global batch argument, so the user's is known only if they give both of its factors."""
    factors = [theirs.get(name, "") for name in ("per-device-train-batch-size", "gradient-accumulation-steps")]
    if not all(factor.isdigit() for factor in factors):
        return []
    batch = int(factors[0]) * int(factors[1]) * run.job.hardware.world_size
    if batch == run.job.global_batch_size:
        return []
    return [
        f"your command has a global batch of {batch} on these GPUs, but the search is for {run.job.global_batch_size}. "
        "If yours is right, set global_batch_size and search again."
    ]


def lacks_job(job: Job, recipe: Recipe) -> str | None:
    return "cannot turn on fp8 through the Trainer's arguments" if job.precision == "fp8" else None


def lacks(run: Run) -> str | None:
    finetuning, layout = run.job.finetuning or Finetuning(), run.layout
    if finetuning.is_quantised and (layout.zero_stage == 3 or layout.tp > 1):
        return "cannot shard quantised weights without changes to the training script"
    if run.job.model.num_decoder_layers and _recomputes_some(run):
        return "recomputes every layer or none in an encoder-decoder model"
    if finetuning.objective in ("dpo", "grpo") and _recomputes_some(run):
        return "recomputes every layer or none under DPO and GRPO, since TRL ignores every_n_layers"
    if (version := run.recipe.version) and version < _HAS_INTERVAL and _recomputes_some(run):
        return f"recomputes every layer or none under transformers {version}, which has no every_n_layers"
    return lacks_axes(layout, "cp", "ep") or lacks_checkpoint_interval(layout)
