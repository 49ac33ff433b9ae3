"""Writes overrides for a Megatron-Bridge recipe. The recipe supplies the model's other settings."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from hpsearch.core.job import Job
from hpsearch.core.model import Model
from hpsearch.core.space import Space
from hpsearch.trainers import mcore
from hpsearch.trainers.base import OwnSettings, Run, Trainer
from hpsearch.trainers.bridge import architecture, speedups
from hpsearch.trainers.mcore import speedups as core
from hpsearch.trainers.mcore.own import own_settings
from hpsearch.trainers.merging import (
    Values,
    changed_job,
    differing,
    merge_overrides,
    option_texts,
    override_values,
    split_command,
)
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script, usage_in_checkout

_PROGRAM = "scripts/training/run_recipe.py"
_NO_CHECKOUT = usage_in_checkout("Megatron-Bridge", f"production.trainer=bridge production.command=DIR/{_PROGRAM}")
_NARROWEST_FIRST = ("fp4", "mxfp8", "fp8", "fp16", "bf16")


class Bridge(Trainer):
    name = "Megatron-Bridge"
    version = "0.7 and 0.8"
    profile = "megatron"  # conf/trainer/nemo.yaml applies only to Bridge's performance recipes
    knobs = frozenset({"tp", "pp", "vp", "cp", "ep", "mbs", "act_ckpt_layers", "zero_stage"}) | core.TUNED
    runs_trials = False
    takes_overrides = ""
    model_options: ClassVar = {"model.num_layers": "num_layers", "model.hidden_size": "hidden_size"}

    def own_settings(self, job: Job) -> OwnSettings:
        return own_settings(job, self.recipe, speedups.as_settings(job, self._stated))

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        return core.narrowed(job, super().narrowed(job, space, notes), self.own_settings(job).knobs)

    @cached_property
    def _stated(self) -> dict[str, str]:
        return override_values(split_command(self.recipe.command).arguments)

    def render(self, run: Run) -> Script:
        job, command = run.job, split_command(run.recipe.command)
        shape, stated = _shape(job), override_values(command.arguments)
        features = architecture.overrides(job.model)
        unsaid = {key: value for key, value in features.items() if key not in stated}
        further = str((stated | unsaid).get("model.mtp_num_layers"))
        layout = layout_settings(run, stated, int(further) if further.isdigit() else 0)
        # Bridge's scripts would not take ++key for an override. Every key here is in every recipe of this model anyway.
        ours = [word.removeprefix("++") for word in merge_overrides([], {**shape, **unsaid, **layout})]
        replaced = override_values(ours)
        theirs = [word for word in command.arguments if not override_values([word]).keys() & replaced]
        precision, warnings = _precision(job, command.arguments)
        warnings += changed_job(stated, shape) + architecture.warnings(job.model, stated)
        warnings += mcore.padding_warnings(job.model, run.layout) + core.warnings(job, run.layout)
        usage = f"Pass this script --recipe {architecture.recipe(job.model)} and your data.\n{_NO_CHECKOUT}"
        start = [*command.torchrun(job.hardware), *(command.program or [_PROGRAM])]
        return Script(
            words=[*start, *theirs, *precision, FURTHER_ARGUMENTS, *ours],
            environment=speedups.environment(run),
            in_checkout="" if command.program else _PROGRAM,
            usage="" if command.program else usage,
            warnings=warnings,
        )

    def lacks(self, run: Run) -> str | None:
        """The overlaps, fp8 weights and precision-aware optimizer of Bridge's recipes all need a sharded optimizer."""
        lack = mcore.lacks_sharded_optimizer(run.layout) or mcore.lacks(run)
        caps_ranks = self._stated.get("model.moe_expert_rank_capacity_factor", "null") != "null"
        return lack or core.lacks(speedups.as_launched(run.job), run.layout, speedups.CORE, caps_ranks)

    def lacks_job(self, job: Job) -> str | None:
        if mcore.kind_of(job.model) != "gpt":
            return "has recipes for decoders only"
        return speedups.lacks_numerics(job, self._stated)

    def lacks_model(self, model: Model) -> str | None:
        if model.family.startswith("qwen3_5"):
            return (
                "builds Qwen3.5 as a hybrid with two layers for each of the model's, and hpsearch cannot write that "
                "config. Use production.trainer=megatron"
            )
        if self.recipe.command or mcore.is_described(model) or mcore.is_built_by_bridge(model):
            return None
        return f"{mcore.no_settings_for(model, mcore.gaps(model))}, so it needs your production.command"


def _precision(job: Job, theirs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the precision override and warnings.

    The user's own stays, since it may select a particular fp8 recipe.
    """
    values, recipe = override_values(theirs), option_texts(tuple(theirs)).get("recipe", "").partition(" ")[0]
    switched_on = [name for name in ("fp4", "fp8") if values.get(f"mixed_precision.{name}", "null") != "null"]
    switched_on = [f"{name} {values.get('mixed_precision.fp8_recipe')}" for name in switched_on]
    for said in (*switched_on, values.get("mixed_precision", ""), recipe):
        if named := next((name for name in _NARROWEST_FIRST if name in said), None):
            return [], differing({"precision": named.replace("fp4", "nvfp4")}, {"precision": job.precision})
    # Our override would replace the whole section, including the keys that the user set in it.
    if not (preset := speedups.preset_of(job)) or any(key.startswith("mixed_precision") for key in values):
        return [], [
            f"the search is for {job.precision}, but the launch file does not set a precision. Set it in your recipe."
        ]
    return [f"mixed_precision={preset}"], []


def _shape(job: Job) -> Values:
    model = job.model
    return {
        "model.num_layers": model.num_layers,
        "model.hidden_size": model.hidden_size,
        **({"model.ffn_hidden_size": dense.width} if (dense := mcore.blocks_of(model).dense) else {}),
        **({"model.moe_ffn_hidden_size": model.ffn_hidden_size} if model.num_experts else {}),
        "model.num_attention_heads": model.num_heads,
        "model.num_query_groups": model.num_kv_heads,
        "model.seq_length": model.seq_length,
        "dataset.seq_length": model.seq_length,
        "train.global_batch_size": job.global_batch_size,  # benchmark recipes rescale it unless it is given
    }


def layout_settings(run: Run, stated: Mapping[str, str], prediction_layers: int) -> Values:
    return {**_layout(run, prediction_layers), **speedups.overrides(run, stated)}


def _layout(run: Run, prediction_layers: int) -> Values:
    layout = run.layout
    exchange = mcore.cp_comm_type(run.job.model, layout)
    stages = {"model.pipeline_model_parallel_layout": mcore.stage_layout(layout, prediction_layers)}
    if mcore.is_hybrid(run.job.model):
        own, _, further = mcore.stage_pattern(run.job.model, layout).partition("/")
        pattern = "/".join([own, *[further.partition("/")[0]] * prediction_layers] if further else [own])
        stages = dict.fromkeys(stages) | {"model.hybrid_layer_pattern": pattern}
    return {
        "model.tensor_model_parallel_size": layout.tp,
        "model.pipeline_model_parallel_size": layout.pp,
        "model.virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        **stages,
        "model.num_layers_in_first_pipeline_stage": None,
        "model.num_layers_in_last_pipeline_stage": None,
        "model.account_for_embedding_in_pipeline_split": False,
        "model.account_for_loss_in_pipeline_split": False,
        "model.context_parallel_size": layout.cp,
        **({"model.cp_comm_type": exchange} if exchange else {}),
        "model.expert_model_parallel_size": layout.ep,
        "model.expert_tensor_parallel_size": layout.expert_tp,
        "model.sequence_parallel": layout.sequence_parallel,
        "train.micro_batch_size": layout.mbs,
        "optimizer.use_distributed_optimizer": True,
        "ddp.use_distributed_optimizer": True,
    }
