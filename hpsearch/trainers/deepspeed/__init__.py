"""Writes DeepSpeed's JSON, and the Trainer arguments that go with it."""

import json
from pathlib import Path
from typing import Any

from hpsearch.core.errors import InputError
from hpsearch.core.finetuning import Finetuning
from hpsearch.core.job import Job
from hpsearch.core.model import Model
from hpsearch.core.space import Space
from hpsearch.core.units import ELEMENT_BYTES, readable
from hpsearch.models.llama import LlamaLike
from hpsearch.models.transformer import shape_of
from hpsearch.trainers.base import OwnSettings, Run
from hpsearch.trainers.huggingface import HuggingFaceTrainer
from hpsearch.trainers.huggingface import arguments as trainer_arguments
from hpsearch.trainers.huggingface.engine import TrialOptions
from hpsearch.trainers.limits import lacks_axes, without_prediction
from hpsearch.trainers.merging import changed_job, split_command
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script, beside_script

_FILE = "deepspeed.json"
_SECONDARY_GROUP = "zero_hpz_partition_size"
_SIZED_BY_THE_MODEL = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")


class DeepSpeed(HuggingFaceTrainer):
    name = "DeepSpeed"
    version = "0.20, under transformers 5.27"
    profile = "deepspeed"
    knobs = frozenset({"tp", "pp", "mbs", "act_ckpt_layers", "zero_stage", "offload"})
    config_option = "deepspeed"
    own_libraries = ("deepspeed",)

    def own_settings(self, job: Job) -> OwnSettings:
        """ZeRO++ keeps a second copy of the weights, sharded within each group of zero_hpz_partition_size ranks."""
        group = _secondary_group(self.recipe.config, job)
        return OwnSettings(spare_bytes=ELEMENT_BYTES[job.precision] / group if group else 0)

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        if spare := self.own_settings(job).spare_bytes:
            notes.append(
                f"Your {_SECONDARY_GROUP} of {_secondary_group(self.recipe.config, job)} keeps a second copy of "
                f"the weights under ZeRO 3: {readable(spare * job.model.num_parameters)} more on each GPU."
            )
        return super().narrowed(job, space, notes)

    def render(self, run: Run) -> Script:
        command, files = split_command(run.recipe.command), {_FILE: json.dumps(config(run), indent=2) + "\n"}
        if run.layout.pp > 1:
            stages = "/".join(map(str, run.layout.stage_layers))
            return Script(
                words=[
                    *command.torchrun(run.job.hardware),
                    FURTHER_ARGUMENTS,
                    "--deepspeed_config",
                    beside_script(_FILE),
                ],
                files=files,
                usage=f"Pass this script a training script whose PipelineModule has {run.layout.pp} stages, of "
                f"{stages} layers, and recomputes {'every layer' if run.layout.act_ckpt_layers else 'nothing'}.",
            )
        program = trainer_arguments.program_with_arguments(run, command, {"deepspeed": beside_script(_FILE)})
        theirs = _read(run.recipe.config)
        found = {f"{name}.enabled": theirs[name].get("enabled", "auto") for name in ("bf16", "fp16") if name in theirs}
        fixed = {f"{name}.enabled": run.job.precision == name for name in ("bf16", "fp16")}
        warnings = changed_job(theirs | found, fixed | {"train_batch_size": run.job.global_batch_size})
        return Script(
            words=[*command.torchrun(run.job.hardware), *program],
            files=files,
            usage=trainer_arguments.usage(run, command),
            warnings=warnings
            + trainer_arguments.warnings(run, command)
            + without_prediction(run.job.model, "transformers"),
        )

    def lacks(self, run: Run) -> str | None:
        layout, model, finetuning = run.layout, run.job.model, run.job.finetuning or Finetuning()
        if layout.pp > 1:
            return _lacks_pipeline(run)
        if layout.zero_stage == 3 and layout.world_size % (group := _secondary_group(run.recipe.config, run.job) or 1):
            return f"needs your {_SECONDARY_GROUP} of {group} to divide the {layout.world_size} GPUs under ZeRO 3"
        plain = finetuning.method == "full" and finetuning.objective == "lm"
        if layout.tp > 1 and not (plain and _has_auto_tp(model) and model.num_kv_heads % layout.tp == 0):
            return f"has no automatic TP {layout.tp} for this model and workload"
        if layout.tp > 1 and (layout.zero_stage == 3 or layout.offload):
            return "is not searched with TP under ZeRO 3 or offload"
        if finetuning.optimizer == "adafactor" and (layout.zero_stage or run.job.precision != "fp32"):
            return (
                "flattens the weight matrices that Adafactor needs to factor, which would change what the model learns"
            )
        return trainer_arguments.lacks(run)

    def lacks_job(self, job: Job) -> str | None:
        if job.finetuning and job.finetuning.objective == "ppo":
            return "cannot run hpsearch's PPO loop, which needs engine=accelerate"
        return trainer_arguments.lacks_job(job, self.recipe)

    def has_sequence_parallel(self, job: Job) -> bool:
        return False

    def trial_options(self, run: Run, folder: Path) -> TrialOptions:
        path = str(folder / _FILE)
        return TrialOptions({"deepspeed": path}, {_FILE: json.dumps(config(run), indent=1)}, deepspeed_config=path)


def _read(text: str | None) -> dict[str, Any]:
    try:
        content = json.loads(text or '{"gradient_clipping": "auto"}')
    except ValueError as error:
        raise InputError(f"production.config is not valid JSON: {error}.") from None
    sections = ("zero_optimization", "bf16", "fp16", "tensor_parallel")
    if not isinstance(content, dict) or not all(isinstance(content.get(key, {}), dict) for key in sections):
        raise InputError(f"production.config must be a JSON object, and so must its sections {', '.join(sections)}.")
    return content


def _secondary_group(text: str | None, job: Job) -> int:
    """Returns the size of ZeRO++'s secondary group, or 0 if it is off. DeepSpeed caps it at the job's size."""
    size = str(_read(text).get("zero_optimization", {}).get(_SECONDARY_GROUP))
    return min(int(size), job.hardware.world_size) if size.isdecimal() and int(size) > 1 else 0


def config(run: Run) -> dict[str, Any]:
    job, layout, theirs = run.job, run.layout, _read(run.recipe.config)
    zero = {key: value for key, value in theirs.get("zero_optimization", {}).items() if "offload" not in key}
    if layout.pp == 1:  # "auto" makes the Trainer size them to the model; DeepSpeed's defaults take gigabytes
        zero = dict.fromkeys(_SIZED_BY_THE_MODEL[: 3 if layout.zero_stage == 3 else 1], "auto") | zero
    if layout.zero_stage == 3:  # otherwise the saved weights cannot be loaded without DeepSpeed
        zero.setdefault("stage3_gather_16bit_weights_on_model_save", True)
    on_cpu = job.hardware.device.kind == "cpu"
    # Predictions assume overlap, which only stage 3 has by default.
    if layout.zero_stage and layout.pp == 1 and not on_cpu:
        zero.setdefault("overlap_comm", True)
    for key in ("offload_optimizer", "offload_param")[: layout.offload]:
        zero[key] = {"device": "cpu", "pin_memory": not on_cpu}
    merged = {key: value for key, value in theirs.items() if key not in ("bfloat16", "tensor_parallel")} | {
        # The Trainer checks this against all ranks, whereas DeepSpeed counts only data-parallel replicas.
        "train_batch_size": job.global_batch_size if layout.tp == 1 else "auto",
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": run.micro_batches,
        "zero_optimization": zero | {"stage": layout.zero_stage},
        "bf16": theirs.get("bf16", {}) | {"enabled": job.precision == "bf16"},
        "fp16": theirs.get("fp16", {}) | {"enabled": job.precision == "fp16"},
    }
    if layout.tp > 1:
        merged["tensor_parallel"] = theirs.get("tensor_parallel", {}) | {"autotp_size": layout.tp}
    is_adamw = (job.finetuning or Finetuning()).optimizer in ("adamw", "adamw_unfused")
    if not is_adamw:
        merged["zero_allow_untested_optimizer"] = True
    if layout.offload and (on_cpu or not is_adamw):  # otherwise DeepSpeed swaps in its own Adam
        merged["zero_force_ds_cpu_optimizer"] = False
    return {key: value for key, value in merged.items() if value != "auto" or layout.pp == 1}


def _has_auto_tp(model: Model) -> bool:
    """AutoTP finds projections by name, so it is searched only for dense models with Llama's modules and embeddings."""
    is_like_llama = shape_of(model).modules is LlamaLike.modules and not (model.inspected or shape_of(model).vision)
    return is_like_llama and not model.num_experts and model.embedding.scale == 1


def _lacks_pipeline(run: Run) -> str | None:
    layout, model = run.layout, run.job.model
    if not run.recipe.has_pipeline_script:
        return (
            "needs a script with a PipelineModule for PP; if you have one, "
            "list pipeline_parallel_sizes with engine=deepspeed"
        )
    if model.num_decoder_layers or model.inspected or shape_of(model).vision or layout.zero_stage > 1:
        return "is searched with PP only for known models with a single stack of layers, under ZeRO 0 or 1"
    if 0 < layout.act_ckpt_layers < max(layout.stage_layers):
        return "recomputes all of a pipeline's layers, or none"
    return lacks_axes(layout, "tp", "vp", "cp", "ep")
