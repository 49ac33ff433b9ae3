"""DeepSpeed's JSON, with the Trainer arguments that agree with it."""

import json
from typing import Any

from hpsearch.core.errors import InputError
from hpsearch.exports import trainer_arguments
from hpsearch.exports.merging import changed_job, split_command
from hpsearch.exports.script import Script, beside_script
from hpsearch.exports.target import Run, Target, lacks_axes, lacks_checkpoint_interval

_FILE = "deepspeed.json"
_AUTO_TP = ("llama", "mistral", "qwen2", "qwen3")


def _render(run: Run) -> Script:
    command, theirs = split_command(run.recipe.command), _read(run.recipe.config)
    program = trainer_arguments.program_with_arguments(run, command, {"deepspeed": beside_script(_FILE)})
    warnings = changed_job(theirs, {"train_batch_size": run.job.global_batch_size})
    return Script(
        words=[*command.torchrun(run.job.hardware), *program],
        files={_FILE: json.dumps(_config(run, theirs), indent=2) + "\n"},
        usage="" if command.program else trainer_arguments.USAGE,
        warnings=warnings or trainer_arguments.batch_warnings(run, command),
    )


def _read(text: str | None) -> dict[str, Any]:
    try:
        content = json.loads(text or '{"gradient_clipping": "auto"}')
    except ValueError as error:
        raise InputError(f"production.config is not valid JSON: {error}.") from None
    sections = ("zero_optimization", "bf16", "fp16", "tensor_parallel")
    if not isinstance(content, dict) or not all(isinstance(content.get(key, {}), dict) for key in sections):
        raise InputError(f"production.config must be a JSON object, as must its {', '.join(sections)}.")
    return content


def _config(run: Run, theirs: dict[str, Any]) -> dict[str, Any]:
    job, layout = run.job, run.layout
    zero = {key: value for key, value in theirs.get("zero_optimization", {}).items() if "offload" not in key}
    if layout.zero_stage == 3:  # or the Trainer would save no weights that can be loaded without DeepSpeed
        zero.setdefault("stage3_gather_16bit_weights_on_model_save", True)
    config = {key: value for key, value in theirs.items() if key not in ("bfloat16", "tensor_parallel")} | {
        # The Trainer checks this against all ranks, where DeepSpeed counts only the replicas.
        "train_batch_size": job.global_batch_size if layout.tp == 1 else "auto",
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": run.micro_batches,
        "zero_optimization": zero | {"stage": layout.zero_stage},
        "bf16": theirs.get("bf16", {}) | {"enabled": job.precision == "bf16"},
        "fp16": theirs.get("fp16", {}) | {"enabled": job.precision == "fp16"},
    }
    if layout.tp > 1:
        config["tensor_parallel"] = theirs.get("tensor_parallel", {}) | {"autotp_size": layout.tp}
    return config


def _lacks(run: Run) -> str | None:
    layout, model = run.layout, run.job.model
    if layout.pp > 1:
        return "pipelines only a model that is written as a PipelineModule"
    if layout.tp > 1 and (model.family not in _AUTO_TP or model.num_kv_heads % layout.tp):
        return f"has no automatic TP {layout.tp} for this model"
    return lacks_axes(layout, "cp", "ep") or lacks_checkpoint_interval(layout)


TARGET = Target(
    name="DeepSpeed",
    version="0.20, under transformers 5.27",
    profile="deepspeed",
    render=_render,
    lacks=_lacks,
    lacks_job=trainer_arguments.lacks_job,
    has_sequence_parallel=lambda job, recipe: False,
    takes_config=True,
)
