"""Megatron-Bridge: overrides for one of its recipes, which brings the model's other settings."""

from hpsearch.core.job import Job
from hpsearch.core.recipe import Recipe
from hpsearch.exports import mcore
from hpsearch.exports.merging import Values, changed_job, merge_overrides, override_values, split_command
from hpsearch.exports.script import FURTHER_ARGUMENTS, Script
from hpsearch.exports.target import Run, Target

_PROGRAM = "scripts/training/run_recipe.py"


def _render(run: Run) -> Script:
    job, command = run.job, split_command(run.recipe.command)
    shape = _shape(job)
    # Its scripts tell an override from an option by its form, and every key here is in every recipe.
    ours = [word.removeprefix("++") for word in merge_overrides([], {**shape, **_layout(run)})]
    replaced = override_values(ours)
    theirs = [word for word in command.arguments if not override_values([word]).keys() & replaced]
    return Script(
        words=[*command.torchrun(job.hardware), *(command.program or [_PROGRAM]), *theirs, FURTHER_ARGUMENTS, *ours],
        environment=mcore.environment(run.layout),
        usage="" if command.program else "Run it in Megatron-Bridge's checkout, with --recipe NAME and your data.",
        warnings=changed_job(override_values(command.arguments), shape) + mcore.padding_warnings(job.model, run.layout),
    )


def _shape(job: Job) -> Values:
    model = job.model
    return {
        "model.num_layers": model.num_layers,
        "model.hidden_size": model.hidden_size,
        "model.moe_ffn_hidden_size" if model.num_experts else "model.ffn_hidden_size": model.ffn_hidden_size,
        "model.num_attention_heads": model.num_heads,
        "model.num_query_groups": model.num_kv_heads,
        "model.seq_length": model.seq_length,
        "dataset.seq_length": model.seq_length,
        "train.global_batch_size": job.global_batch_size,  # benchmark recipes rescale it unless it is given
    }


def _layout(run: Run) -> Values:
    layout, count, sharded = run.layout, run.layout.act_ckpt_layers, mcore.shards_optimizer(run.layout)
    values: dict[str, object] = {
        "model.tensor_model_parallel_size": layout.tp,
        "model.pipeline_model_parallel_size": layout.pp,
        "model.virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "model.pipeline_model_parallel_layout": mcore.stage_layout(layout),
        "model.num_layers_in_first_pipeline_stage": None,
        "model.num_layers_in_last_pipeline_stage": None,
        "model.account_for_embedding_in_pipeline_split": False,
        "model.account_for_loss_in_pipeline_split": False,
        "model.context_parallel_size": layout.cp,
        "model.expert_model_parallel_size": layout.ep,
        "model.expert_tensor_parallel_size": layout.tp,
        "model.sequence_parallel": layout.sequence_parallel,
        "model.recompute_granularity": "full" if count else None,
        "model.recompute_method": "block" if count else None,
        "model.recompute_num_layers": count or None,
        "train.micro_batch_size": layout.mbs,
        "optimizer.use_distributed_optimizer": sharded,
        "ddp.use_distributed_optimizer": sharded,
    }
    return values | ({} if sharded else {"ddp.overlap_param_gather": False})


def _lacks_job(job: Job, recipe: Recipe) -> str | None:
    if job.model.inspected and not recipe.command:
        return f"has no known recipe for {job.model.family}, so it needs your production.command"
    return None if mcore.kind_of(job.model) == "gpt" else "has recipes for decoders only"


TARGET = Target(
    name="Megatron-Bridge",
    version="0.7",
    profile="megatron",  # conf/trainer/nemo.yaml holds only for its performance recipes
    render=_render,
    lacks=mcore.lacks,
    lacks_job=_lacks_job,
)
