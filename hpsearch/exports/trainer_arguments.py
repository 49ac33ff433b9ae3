"""The arguments of transformers' Trainer, which DeepSpeed and Accelerate are both launched with."""

import json
from collections.abc import Sequence

from hpsearch.core.job import Job
from hpsearch.core.recipe import Recipe
from hpsearch.exports.merging import Command, Values, merge_options, option_values
from hpsearch.exports.script import FURTHER_ARGUMENTS
from hpsearch.exports.target import Run, checkpoint_interval

USAGE = "Give it your Trainer script and that script's other arguments."
_RIVALS = "(no-)?(gradient-checkpointing.*|bf16|fp16|activation-checkpointing)|fsdp.*|deepspeed|parallelism-config"


def program_with_arguments(run: Run, command: Command, more: Values) -> Sequence[str]:
    layout, interval = run.layout, checkpoint_interval(run.layout) if run.layout.act_ckpt_layers else None
    ours = {
        "per_device_train_batch_size": layout.mbs,
        "per_device_eval_batch_size": layout.mbs,  # or it would be 8, whatever fits
        "gradient_accumulation_steps": run.micro_batches,
        "auto_find_batch_size": "false",
        "bf16": json.dumps(run.job.precision == "bf16"),
        "fp16": json.dumps(run.job.precision == "fp16"),
        "activation_checkpointing": json.dumps(interval is not None),
        "activation_checkpointing_kwargs": interval and json.dumps({"every_n_layers": interval}),
        "use_cpu": "true" if run.job.hardware.device.kind == "cpu" else None,
    }
    arguments = merge_options(command.arguments, {**ours, **more}, _RIVALS)
    return [*command.program, *arguments, FURTHER_ARGUMENTS] if command.program else [FURTHER_ARGUMENTS, *arguments]


def batch_warnings(run: Run, command: Command) -> list[str]:
    """The Trainer has no argument for the global batch, so theirs is known only where they give both its factors."""
    theirs = option_values(command.arguments)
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
