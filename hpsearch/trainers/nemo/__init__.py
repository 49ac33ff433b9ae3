"""Writes NeMo 1 overrides, for the NeMo Framework Launcher or for the training script that it starts."""

import re
from itertools import accumulate
from pathlib import PurePath
from typing import ClassVar

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.trainers import mcore
from hpsearch.trainers.base import Run
from hpsearch.trainers.external import ExternalTrainer
from hpsearch.trainers.limits import lacks_even_stages
from hpsearch.trainers.mcore.features import BALANCING_LOSS, PARTIAL_ROPE, QK_NORM, ROPE_SCALING
from hpsearch.trainers.mcore.speedups import always_on, environment
from hpsearch.trainers.merging import Command, Values, changed_job, merge_overrides, override_values, split_command
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script, Shell

_LAUNCHER, _UNDER_THE_LAUNCHER = "main.py", "training."
_SHAPE_IF_GIVEN = ("model.num_query_groups", "model.kv_channels", "model.num_moe_experts", "model.moe_router_topk")
SHARDED_OPTIMIZERS = ("distributed_fused_adam", "mcore_distributed_optim")


class Nemo(ExternalTrainer):
    name = "NeMo"
    version = "1.x collection, as in the 24.07 to 24.12 containers"
    profile = "nemo_launcher"
    knobs = frozenset({"tp", "pp", "vp", "cp", "ep", "mbs", "act_ckpt_layers", "zero_stage"})
    takes_overrides = "++"
    model_options: ClassVar = {"model.num_layers": "num_layers", "model.hidden_size": "hidden_size", "training": ""}

    def render(self, run: Run) -> Script:
        job, command = run.job, split_command(run.recipe.command)
        uses_launcher = not command.program or PurePath(command.program[0]).name == _LAUNCHER
        prefix = _UNDER_THE_LAUNCHER * uses_launcher
        theirs = {key.removeprefix(prefix): value for key, value in override_values(command.arguments).items()}
        described = _architecture(job)
        shape = {**_shape(job), **{key: described.get(key) for key in _SHAPE_IF_GIVEN if key in theirs}}
        if (optimizer := theirs.get("model.optim.name", "fused_adam")) not in (
            *SHARDED_OPTIMIZERS,
            "fused_adam",
            "adamw",
        ):
            raise InputError(
                f"production.command has the optimizer {optimizer}, but NeMo is searched with a sharded Adam."
            )
        ours = {**({} if command.program else described), **shape}
        ours |= node_settings(job) if run.is_baseline else layout_settings(run, theirs)
        warnings = changed_job(theirs, shape) + _of_model(job.model, bool(command.program))
        warnings += mcore.padding_warnings(job.model, run.layout)
        if uses_launcher and not run.trial:
            arguments = merge_overrides(command.arguments, {prefix + key: value for key, value in ours.items()})
            stage = [] if command.program else ["stages=[training]", Shell('launcher_scripts_path="$PWD"')]
            return Script(
                words=[
                    *command.start("python3"),
                    *(command.program or [_LAUNCHER]),
                    *stage,
                    *arguments,
                    FURTHER_ARGUMENTS,
                ],
                usage="This script submits its own job."
                + " Run it in launcher_scripts/, with training=RECIPE." * bool(stage),
                warnings=warnings,
                on_every_node=False,
            )
        if uses_launcher:  # a trial runs what the launcher would, but cannot read the launcher's recipe
            script = f"examples/nlp/language_modeling/megatron_{mcore.kind_of(job.model)}_pretraining.py"
            kept = [word.replace(prefix, "", 1) for word in command.arguments if word.lstrip("+~").startswith(prefix)]
            defaults = {key: value for key, value in described.items() if key not in theirs}
            kept = merge_overrides([f"++{word.lstrip('+')}" for word in kept if word[0] != "~"], defaults, r"run\..*")
            command = Command(program=(script,), arguments=tuple(kept))
        arguments = merge_overrides(command.arguments, {**ours, **_trial(run)})
        return Script(
            words=[*command.torchrun(job.hardware), *command.program, *arguments, FURTHER_ARGUMENTS],
            environment=environment(job, run.layout),
            directory=run.recipe.path if uses_launcher else None,
            warnings=warnings,
        )

    def lacks(self, run: Run) -> str | None:
        model, layout = run.job.model, run.layout
        if lack := mcore.lacks_sharded_optimizer(layout):
            return lack
        if layout.zero_stage > 1:
            return f"has no ZeRO stage {layout.zero_stage}"
        if model.num_kv_heads % layout.tp:
            return f"cannot copy {model.num_kv_heads} KV heads over TP {layout.tp}"
        if mcore.cp_comm_type(model, layout):
            return "has no CP for attention with a sliding window or sinks"
        if not model.num_decoder_layers:
            return mcore.lacks(run) or lacks_even_stages(layout)
        split = _encoder_stages(run.job, layout)
        if layout.pp > 1 and (
            not split or any(len(set(s)) > 1 for s in (layout.stage_layers[:split], layout.stage_layers[split:]))
        ):
            return "needs the encoder and the decoder each to be split evenly, over separate stages"
        return mcore.lacks(run)

    def lacks_model(self, model: Model) -> str | None:
        if self.recipe.command or not (missing := _gaps(model)):
            return None
        other = ", or production.trainer=megatron" if mcore.is_described(model) else mcore.or_bridge(model)
        return f"{mcore.no_settings_for(model, missing)}, so it needs your production.command{other}"

    def has_sequence_parallel(self, job: Job) -> bool:
        return not job.model.num_decoder_layers


def _gaps(model: Model) -> list[str]:
    """Returns the parts of the model that NeMo 1 lacks. It is older than most of megatron-core's features."""
    known = (ROPE_SCALING, PARTIAL_ROPE, QK_NORM, BALANCING_LOSS)
    newer = [name for name in mcore.features(model) if name not in known and not model.inspected]
    return [*mcore.gaps(model), *newer, *["layers of one block each"] * mcore.is_hybrid(model)]


def _of_model(model: Model, has_command: bool) -> list[str]:
    if missing := _gaps(model):
        return [f"NeMo {mcore.no_settings_for(model, missing)}. Your command must build them."] * has_command
    unset = "the launch file does not set this model's RoPE scaling. Add it, unless your recipe has it."
    return mcore.departures(model) + [unset] * (ROPE_SCALING in mcore.features(model))


def _in_each_stack(job: Job, values: Values) -> dict[str, object]:
    stacks = ("model.encoder.", "model.decoder.") if job.model.num_decoder_layers else ("model.",)
    return {stack + key: value for stack in stacks for key, value in values.items()}


def _shape(job: Job) -> Values:
    model = job.model
    widths = {"hidden_size": model.hidden_size, "ffn_hidden_size": model.ffn_hidden_size}
    shape = _in_each_stack(job, widths | {"num_attention_heads": model.num_heads, "num_layers": model.num_layers})
    shape |= {"model.global_batch_size": job.global_batch_size, "model.data.seq_length": model.seq_length}
    if not model.num_decoder_layers:
        return shape | {"model.encoder_seq_length": model.seq_length}
    decoder = {
        "model.decoder.num_layers": model.num_decoder_layers,
        "model.data.seq_length_dec": model.decoder_seq_length,
    }
    return shape | decoder | {"model.seq_length": model.seq_length}


def _architecture(job: Job) -> Values:
    model, blocks = job.model, mcore.blocks_of(job.model)
    norm, attention, mlp, window = blocks.norm, blocks.attention, blocks.mlp, blocks.window
    common = {
        "trainer.precision": {"fp32": 32, "fp16": 16}.get(job.precision, "bf16"),
        "model.megatron_amp_O2": job.precision != "fp32",
        "model.max_position_embeddings": model.max_positions or model.seq_length,
    }
    if model.num_decoder_layers:
        return common | _in_each_stack(
            job, {"kv_channels": model.head_dim, "activation": "geglu" if mlp.gated else "gelu"}
        )
    values: dict[str, object] = {
        "kv_channels": model.head_dim,
        "transformer_engine": True,
        f"mcore_{mcore.kind_of(model)}": True,
    }
    if attention.causal:
        values |= {
            "num_query_groups": model.num_kv_heads,
            "normalization": "rmsnorm" if norm.rms else "layernorm",
            "position_embedding_type": "rope" if attention.rotary else "learned_absolute",
            "activation": "fast-swiglu" if mlp.gated else "squared-relu" if mlp.activation == "relu2" else "gelu",
            "bias": mlp.bias,
            "qkv_bias": attention.qkv_bias,
            "qk_layernorm": attention.head_norm is not None,
            "share_embeddings_and_output_weights": model.tied_embeddings,
            "fp8": job.precision == "fp8",
            "fp8_hybrid": job.precision == "fp8",
        }
    optional = {"rotary_base": int(attention.rope_theta or 0), "layernorm_epsilon": norm.eps}
    optional |= {"num_moe_experts": model.num_experts, "moe_router_topk": model.experts_per_token}
    optional["rotary_percentage"] = attention.rotary % 1
    optional["moe_aux_loss_coeff"] = blocks.experts.router.balancing_loss if blocks.experts else None
    values |= {key: value for key, value in optional.items() if value} | (
        {"window_size": [window - 1, 0]} if window else {}
    )
    if not mlp.bias:  # SwiGLU has a fused kernel that needs no bias, and GELU has none
        values |= {"bias_activation_fusion": mlp.gated, "bias_dropout_add_fusion": False}
    if not mlp.dropout:
        values |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}
    return common | _in_each_stack(job, values)


def node_settings(job: Job) -> dict[str, object]:
    return {"trainer.num_nodes": job.hardware.num_nodes, "trainer.devices": job.hardware.gpus_per_node}


def layout_settings(run: Run, theirs: Values) -> Values:
    job, layout, count = run.job, run.layout, run.layout.act_ckpt_layers
    values: dict[str, object] = {
        **node_settings(job),
        "model.tensor_model_parallel_size": layout.tp,
        "model.pipeline_model_parallel_size": layout.pp,
        "model.micro_batch_size": layout.mbs,
    }
    recompute = {"granularity": "full", "method": "block", "num_layers": count}
    values |= _in_each_stack(
        job, {f"activations_checkpoint_{key}": v if count else None for key, v in recompute.items()}
    )
    if theirs.get("model.optim.name") not in SHARDED_OPTIMIZERS:
        values["model.optim.name"] = SHARDED_OPTIMIZERS[0]
    if job.model.num_decoder_layers:
        return values | {"model.pipeline_model_parallel_split_rank": _encoder_stages(job, layout) or 0}
    values |= {
        "model.virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "model.context_parallel_size": layout.cp,
        "model.expert_model_parallel_size": layout.ep,
        "model.sequence_parallel": layout.sequence_parallel,
        "model.overlap_p2p_comm": layout.vp > 1,
        "model.batch_p2p_comm": layout.vp == 1,
        "model.num_micro_batches_with_partial_activation_checkpoints": None,
        "model.activations_checkpoint_layers_per_pipeline": None,
        "model.fsdp": False,
    }
    if job.model.num_experts:
        values |= {"model.expert_tensor_parallel_size": layout.tp, "model.moe_token_dispatcher_type": "alltoall"}
        values |= {"model.moe_grouped_gemm": True} if always_on(job) else {}
    return values | ({} if layout.sequence_parallel else {"model.ub_tp_comm_overlap": False})


def _trial(run: Run) -> Values:
    if not run.trial:
        return {}
    values: dict[str, object] = {
        "trainer.max_steps": run.trial.steps,
        "trainer.val_check_interval": run.trial.steps,
        "trainer.limit_val_batches": 0,
        "trainer.log_every_n_steps": 1,
        "exp_manager.explicit_log_dir": str(run.trial.folder / "nemo"),
        "exp_manager.resume_if_exists": False,
        "exp_manager.resume_from_checkpoint": None,
        "exp_manager.create_checkpoint_callback": False,
        "exp_manager.create_wandb_logger": False,
        "exp_manager.step_timing_kwargs.sync_cuda": True,
        "exp_manager.step_timing_kwargs.buffer_size": 1,  # otherwise each time is a mean over several steps
        "model.resume_from_checkpoint": None,
        "model.rampup_batch_size": None,
    }
    stated = (key.removeprefix(_UNDER_THE_LAUNCHER) for key in override_values(run.recipe.command))
    values |= {key: False for key in stated if re.fullmatch(r"exp_manager\.create_\w+_logger", key)}
    if mcore.kind_of(run.job.model) != "gpt":  # the other scripts have no mock data, and read the user's
        return values
    values |= {"model.data.data_impl": "mock", "model.data.data_prefix": []}
    if not run.recipe.command:  # only NeMo's default tokenizer is then available
        values["model.override_vocab_size"] = mcore.padded_vocabulary(run.job.model, run.layout.tp)
    return values


def _encoder_stages(job: Job, layout: Layout) -> int | None:
    """Returns how many stages hold the encoder, or None if the encoder does not end where a stage does."""
    ends = list(accumulate(layout.stage_layers[:-1]))
    return ends.index(job.model.num_layers) + 1 if job.model.num_layers in ends else None
