"""Writes Megatron-LM's command line."""

from dataclasses import replace
from typing import ClassVar

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.model import Model
from hpsearch.core.recipe import Recipe, Version
from hpsearch.core.space import Space
from hpsearch.trainers import mcore
from hpsearch.trainers.base import OwnSettings, Run
from hpsearch.trainers.external import ExternalTrainer
from hpsearch.trainers.mcore import speedups as core
from hpsearch.trainers.mcore.own import own_settings
from hpsearch.trainers.megatron import model, options, speedups, support
from hpsearch.trainers.megatron.options import Options
from hpsearch.trainers.megatron.program import OWN_SCRIPT, RELEASES, lacks_program, program_of
from hpsearch.trainers.megatron.trial import as_trial
from hpsearch.trainers.merging import Values, merge_options, option_texts, split_command
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script, search_path, usage_in_checkout

_SHARDS_ANY_OPTIMIZER, _DROPS_ROPE_FACTOR = Version(0, 18), Version(0, 19)
_USAGE = "Pass this script --train-iters, --eval-interval, and your data, tokenizer, learning rate and checkpoints."
_NO_CHECKOUT = "\n" + usage_in_checkout("Megatron-LM", "engine=megatron engine.path=DIR")


class Megatron(ExternalTrainer):
    name = "Megatron-LM"
    version = "core 0.16 or later"
    releases = RELEASES
    profile = "megatron"
    knobs = frozenset({"tp", "pp", "vp", "cp", "ep", "mbs", "act_ckpt_layers", "zero_stage"}) | core.TUNED
    revision = 3  # earlier revisions left overlaps, CUDA graphs and the dispatcher as in the user's command
    other_files = (OWN_SCRIPT,)
    model_options: ClassVar = {"num-layers": "num_layers", "hidden-size": "hidden_size"}

    def own_settings(self, job: Job) -> OwnSettings:
        theirs = option_texts(split_command(self.recipe.command).arguments)
        return own_settings(job, self.recipe, speedups.as_settings(theirs))

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        if job.precision == "fp8" and not job.numerics.fp8_recipe:
            notes.append(
                "Without an fp8_recipe, Megatron-LM uses delayed scaling, which cannot recompute layernorm or moe_act."
            )
        return core.narrowed(job, super().narrowed(job, space, notes), self.own_settings(job).knobs)

    def render(self, run: Run) -> Script:
        job, layout, command = run.job, run.layout, split_command(run.recipe.command)
        has_command = bool(command.program)
        release = _release(run)
        theirs, program = option_texts(command.arguments), program_of(job, run.recipe, release)
        if "yaml-cfg" in theirs:
            raise InputError("production.command is not allowed: with --yaml-cfg, Megatron would ignore the layout.")
        kept, notes = options.fitted_to(layout, command.arguments)
        ours = model.arguments(job, theirs, release, has_command)
        tuned = speedups.flags(job, layout, theirs, release)
        notes += options.overruled(theirs, tuned)
        arguments = merge_options(kept, {**ours, **_layout(run, theirs, ours), **tuned, **_loader(job, theirs)})
        environment = core.environment(job, layout)
        if run.is_baseline:
            arguments, notes, environment = merge_options(command.arguments, ours), [], {}
        if run.trial:
            arguments = as_trial(arguments, job, run.recipe.version, run.trial.steps)
        wrapper = tuple(word for word in command.wrapper if word.partition("=")[0] not in environment)
        warnings = model.warnings(job, theirs, run.recipe.version and release, has_command) + options.warnings(theirs)
        keeps_tp = run.recipe.baseline is not None and run.recipe.baseline.tp == layout.tp
        warnings += mcore.padding_warnings(job.model, layout) * (not keeps_tp) + core.warnings(job, layout)
        if release == _DROPS_ROPE_FACTOR and ours.get("rope-scaling-factor", 8) != 8 and not program.files:
            warnings.append(f"the scripts of megatron-core {release} ignore --rope-scaling-factor, and scale by 8.")
        if "step-batch-size-schedule" in theirs:
            multiple = layout.dp * layout.mbs
            warnings.append(f"every batch of --step-batch-size-schedule must be a multiple of DP x MBS = {multiple}.")
        start = replace(command, wrapper=wrapper).torchrun(job.hardware)
        needs_checkout = not (has_command or program.directory or program.files)
        return Script(
            words=[*start, *program.words, *arguments, FURTHER_ARGUMENTS],
            environment=search_path(run.recipe) | environment | program.environment,
            files=program.files,
            setup=run.recipe.setup,
            directory=program.directory,
            in_checkout="pretrain_gpt.py" * needs_checkout,
            usage="" if has_command else _USAGE + _NO_CHECKOUT * needs_checkout,
            notes=notes,
            warnings=warnings,
        )

    def lacks(self, run: Run) -> str | None:
        job, layout, theirs = run.job, run.layout, option_texts(run.recipe.command)
        if job.model.num_decoder_layers and layout.pp > 1:
            return "has no pipeline for an encoder-decoder model"
        if layout.zero_stage and not _can_shard(run.recipe, theirs):
            return f"cannot shard the optimizer {theirs['optimizer']} before megatron-core {_SHARDS_ANY_OPTIMIZER}"
        if core.uses_fsdp(layout) and (run.recipe.version or core.FSDP_SINCE) < core.FSDP_SINCE:
            return f"needs megatron-core {core.FSDP_SINCE} or later for ZeRO stage {layout.zero_stage} (engine.version)"
        if layout.dp_overlap and theirs.get("optimizer") == "muon" and not _can_shard(run.recipe, theirs):
            return f"has no DP overlap for the optimizer muon before megatron-core {_SHARDS_ANY_OPTIMIZER}"
        release = _release(run)
        if theirs and job.model.num_experts and layout.expert_tp > 1 and model.has_biases(job, theirs, release):
            return "cannot split experts that have biases over TP, and your command lacks --disable-bias-linear"
        if theirs and (layout.tp_overlap or layout.ep_overlap) and model.is_in_fp32(job, theirs, release):
            return "has no TP or EP overlap in fp32, and your command lacks --bf16"
        lack = mcore.lacks(run) or support.lacks(job.model, layout, release)
        lack = lack or core.lacks(job, layout, release, caps_ranks="moe-expert-rank-capacity-factor" in theirs)
        return lack or options.lacks(layout, theirs)

    def lacks_job(self, job: Job) -> str | None:
        if job.model.num_decoder_layers not in (0, job.model.num_layers):
            return "always gives a decoder as many layers as its encoder"
        return None

    def lacks_model(self, model: Model) -> str | None:
        return support.lacks_model(model, self.recipe.version, bool(self.recipe.command))

    def lacks_own_program(self, job: Job, recipe: Recipe) -> str | None:
        return lacks_program(job, recipe)


def _release(run: Run) -> Version:
    """The user's own command is always written for their release, even if that lacks a feature of the model."""
    stated = run.recipe.version
    return stated if stated and run.recipe.command else support.release_for(run.job.model, stated)


def _layout(run: Run, theirs: Options, ours: Values) -> Values:
    layout, prediction_layers = run.layout, str({**theirs, **ours}.get("mtp-num-layers"))
    stages = mcore.stage_layout(layout, int(prediction_layers) if prediction_layers.isdigit() else 0)
    values: dict[str, object] = {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "num-virtual-stages-per-pipeline-rank": layout.vp if layout.vp > 1 and not stages else None,
        "pipeline-model-parallel-layout": stages,
        "context-parallel-size": layout.cp,
        "expert-model-parallel-size": layout.ep,
        "expert-tensor-parallel-size": layout.expert_tp if run.job.model.num_experts else None,
        "sequence-parallel": layout.sequence_parallel,
        "micro-batch-size": layout.mbs,
        "use-distributed-optimizer": mcore.shards_optimizer(layout) and _can_shard(run.recipe, theirs),
    }
    if mcore.is_hybrid(run.job.model):  # a hybrid's stages can only be given in its layer pattern
        values |= dict.fromkeys(("num-virtual-stages-per-pipeline-rank", "pipeline-model-parallel-layout"))
        values |= model.pattern(run.job, layout, theirs)
    if exchange := mcore.cp_comm_type(run.job.model, layout, theirs.get("cp-comm-type", "p2p")):
        values |= {"cp-comm-type": exchange, "hierarchical-context-parallel-sizes": None}
    return values


def _loader(job: Job, theirs: Options) -> Values:
    values: dict[str, object] = {}
    # Attention masks later tokens by itself. A mask from the loader would take a byte for each pair of tokens.
    if mcore.kind_of(job.model) == "gpt" and "reset-attention-mask" not in theirs:
        values["no-create-attention-mask-in-dataloader"] = True
    if "step-batch-size-schedule" in theirs:  # Megatron refuses the two together
        values["global-batch-size"] = None
    return values


def _can_shard(recipe: Recipe, theirs: Options) -> bool:
    is_recent = recipe.version is not None and recipe.version >= _SHARDS_ANY_OPTIMIZER
    return is_recent or "muon" not in theirs.get("optimizer", "")
