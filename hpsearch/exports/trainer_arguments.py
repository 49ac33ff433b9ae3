"""The arguments of transformers' Trainer, which DeepSpeed and Accelerate are both launched with."""

import json
from collections.abc import Sequence

from hpsearch.core.job import Job
from hpsearch.core.recipe import Recipe
from hpsearch.core.workload import Workload
from hpsearch.exports.merging import Command, Values, changed_job, merge_options, option_values
from hpsearch.exports.script import FURTHER_ARGUMENTS
from hpsearch.exports.target import Run, checkpoint_interval, lacks_axes, lacks_checkpoint_interval

USAGE = "Give it your Trainer script and that script's other arguments."
_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw_unfused": "adamw_torch",
    "adamw_8bit": "adamw_bnb_8bit",
    "adafactor": "adafactor",
    "lion": "lion_32bit",
    "rmsprop": "rmsprop",
}
_RIVALS = "(no-)?(gradient-checkpointing.*|bf16|fp16|activation-checkpointing)|fsdp.*|deepspeed|parallelism-config"


def values(run: Run) -> Values:
    layout, interval = run.layout, checkpoint_interval(run.layout) if run.layout.act_ckpt_layers else None
    on_cpu = run.job.hardware.device.kind == "cpu"
    return {
        "per_device_train_batch_size": layout.mbs,
        "per_device_eval_batch_size": layout.mbs,  # or it would be 8, whatever fits
        "gradient_accumulation_steps": run.micro_batches,
        "auto_find_batch_size": "false",
        "bf16": json.dumps(run.job.precision == "bf16"),
        "fp16": json.dumps(run.job.precision == "fp16"),
        "activation_checkpointing": json.dumps(interval is not None),
        "activation_checkpointing_kwargs": interval
        and json.dumps({"every_n_layers": interval, "use_reentrant": False}),
        "use_cpu": "true" if on_cpu else None,
        **_optimizer(run),
    }


def program_with_arguments(run: Run, command: Command, more: Values) -> Sequence[str]:
    arguments = merge_options(command.arguments, {**values(run), **more}, _RIVALS)
    return [*command.program, *arguments, FURTHER_ARGUMENTS] if command.program else [FURTHER_ARGUMENTS, *arguments]


def _optimizer(run: Run) -> Values:
    """Theirs stays, unless the search was told of one."""
    return {"optim": _OPTIMIZERS[run.job.workload.optimizer]} if run.job.workload else {}


def warnings(run: Run, command: Command) -> list[str]:
    theirs = option_values(command.arguments)
    narrow = [name for name in ("bf16", "fp16") if theirs.get(name, "false").lower() != "false"]
    return changed_job(
        theirs | {"precision": narrow[0] if narrow else "auto"}, {"precision": run.job.precision, **_optimizer(run)}
    ) + _batch_warnings(run, theirs)


def _batch_warnings(run: Run, theirs: dict[str, str]) -> list[str]:
    """The Trainer has no argument for the global batch, so theirs is known only where they give both its factors."""
    factors = [theirs.get(name, "") for name in ("per-device-train-batch-size", "gradient-accumulation-steps")]
    if not all(factor.isdigit() for factor in factors):
        return []
    batch = int(factors[0]) * int(factors[1]) * run.job.hardware.world_size
    if batch == run.job.global_batch_size:
        return []
    return [
        f"your command has a global batch of {batch} on these GPUs, and this has {run.job.global_batch_size}. "
        "If yours is right, set global_batch_size and search again."
    ]


def lacks_job(job: Job, recipe: Recipe) -> str | None:
    return "has no fp8 under the Trainer's own arguments" if job.precision == "fp8" else None


def lacks(run: Run) -> str | None:
    workload, layout = run.job.workload or Workload(), run.layout
    if workload.is_quantised and (layout.zero_stage == 3 or layout.tp > 1):
        return "cannot shard quantised weights without changes to the training script"
    if run.job.model.num_decoder_layers and 0 < layout.act_ckpt_layers < run.job.model.total_layers:
        return "recomputes all of an encoder and a decoder, or nothing"
    return lacks_axes(layout, "cp", "ep") or lacks_checkpoint_interval(layout)
