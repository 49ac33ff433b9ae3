"""Writes Accelerate's YAML for DDP or FSDP2, and the Trainer arguments that go with it."""

import json
from pathlib import Path
from typing import Any

import yaml

from hpsearch.core.errors import InputError
from hpsearch.core.finetuning import OFFLOAD_ALL, OFFLOAD_OPTIMIZER, Finetuning
from hpsearch.trainers.base import Run
from hpsearch.trainers.huggingface import HuggingFaceTrainer
from hpsearch.trainers.huggingface import arguments as trainer_arguments
from hpsearch.trainers.huggingface.engine import TrialOptions
from hpsearch.trainers.limits import lacks_axes, without_prediction
from hpsearch.trainers.merging import Command, Values, changed_job, option_values, split_command
from hpsearch.trainers.script import FURTHER_ARGUMENTS, MASTER_ADDR, MASTER_PORT, NODE_RANK, Script, beside_script

_FILE, _TRLX_FILE = "accelerate.yaml", "trlx.yaml"
_CONFLICTING = ("deepspeed_config", "megatron_lm_config", "parallelism_config", "fsdp_config", "gpu_ids")
# The user's other FSDP settings either conflict with the layout or belong to FSDP 1.
_KEPT_OF_FSDP = ("fsdp_auto_wrap_policy", "fsdp_transformer_layer_cls_to_wrap", "fsdp_min_num_params")


class Accelerate(HuggingFaceTrainer):
    name = "Accelerate"
    version = "1.16, under transformers 5.27"
    profile = "accelerate"
    knobs = frozenset({"mbs", "act_ckpt_layers", "zero_stage", "offload", "rollout_chunk"})
    config_option = "config-file"
    other_files = (_TRLX_FILE,)

    def render(self, run: Run) -> Script:
        command, hardware, finetuning = (
            split_command(run.recipe.command),
            run.job.hardware,
            run.job.finetuning or Finetuning(),
        )
        rendezvous = ("--machine_rank", NODE_RANK, "--main_process_ip", MASTER_ADDR, "--main_process_port", MASTER_PORT)
        start = command.start("accelerate", "launch", "--config_file", beside_script(_FILE), *rendezvous)
        if hardware.device.kind == "cpu":  # on CPUs, `accelerate launch` silently starts only one process
            start = command.torchrun(hardware)
        ours = _config(run, theirs := _read(run.recipe.config))
        files = {_FILE: yaml.safe_dump(ours, sort_keys=False)}
        if finetuning.objective == "ppo":
            return Script(
                words=[*start, *command.program, *command.arguments, FURTHER_ARGUMENTS],
                files=files | {_TRLX_FILE: yaml.safe_dump(_trlx_keys(run, finetuning), sort_keys=False)},
                usage=f"Your script must update its TRLConfig with the keys of {_TRLX_FILE}.",
            )
        return Script(
            words=[*start, *trainer_arguments.program_with_arguments(run, command, _syncing(run, command))],
            files=files,
            usage=trainer_arguments.usage(run, command),
            warnings=changed_job(theirs, {"mixed_precision": ours["mixed_precision"]})
            + trainer_arguments.warnings(run, command)
            + without_prediction(run.job.model, "transformers"),
        )

    def lacks(self, run: Run) -> str | None:
        layout, finetuning = run.layout, run.job.finetuning or Finetuning()
        if finetuning.objective == "ppo" and (layout.zero_stage or layout.act_ckpt_layers):
            return "runs PPO without sharding or checkpointing"
        is_plain = not (
            finetuning.is_quantised or finetuning.has_bitsandbytes_optimizer or finetuning.optimizer == "adafactor"
        )
        if layout.zero_stage and not is_plain:
            return "has no FSDP for quantised weights, bitsandbytes' optimizers or Adafactor"
        if (
            run.job.precision == "fp16"
            and finetuning.method == "full"
            and not (finetuning.master_weights or layout.zero_stage)
        ):
            return "cannot use loss scaling when the weights are stored in fp16; leave master_weights on"
        if layout.offload == OFFLOAD_OPTIMIZER:
            return "cannot offload the optimizer without the weights"
        if layout.zero_stage and run.job.hardware.device.kind == "cpu":
            return "silently runs DDP on CPUs when it is asked for FSDP"
        if layout.zero_stage == 1 and run.micro_batches > 1:
            return "has no ZeRO stage 1"
        # Accelerate's TP and CP need changes to the training script.
        return lacks_axes(layout, "tp", "pp") or trainer_arguments.lacks(run)

    def trial_options(self, run: Run, folder: Path) -> TrialOptions:
        return TrialOptions(_as_trainer_arguments(run))


def _as_trainer_arguments(run: Run) -> Values:
    """Restates the YAML's sharding as Trainer arguments, since `accelerate launch` does not start a trial's ranks."""
    if not run.layout.zero_stage:
        return {}
    fsdp = _config(run, _read(run.recipe.config))["fsdp_config"]
    renamed = {key.removeprefix("fsdp_").replace("offload_params", "cpu_offload"): value for key, value in fsdp.items()}
    config = json.dumps(renamed | {"cpu_ram_efficient_loading": False})  # there is no checkpoint to load
    return {"fsdp": True, "fsdp_config": config, **_syncing(run, Command())}


def _trlx_keys(run: Run, finetuning: Finetuning) -> dict[str, Any]:
    """Returns the layout as keys of a TRLConfig. trlx counts batches and rollouts per process."""
    job, layout = run.job, run.layout
    batches = {"batch_size": job.global_batch_size // layout.dp, "minibatch_size": layout.mbs}
    rollouts = {"num_rollouts": finetuning.num_rollouts // layout.dp, "chunk_size": layout.rollout_chunk}
    return {
        "train": batches | {"seq_length": job.model.seq_length},
        "model": {"num_layers_unfrozen": finetuning.num_layers_unfrozen or -1},
        "method": rollouts
        | {"ppo_epochs": finetuning.ppo_epochs, "gen_kwargs": {"max_new_tokens": finetuning.max_new_tokens}},
    }


def _syncing(run: Run, command: Command) -> Values:
    """Makes the Trainer sync after each micro-batch. Otherwise it holds unsharded gradients between them."""
    if run.layout.zero_stage < 2:
        return {}
    theirs = option_values(command.arguments).get("accelerator-config")
    try:
        config = dict(json.loads(theirs or "{}"))
    except (ValueError, TypeError):
        raise InputError("production.command is not allowed: write --accelerator_config as JSON, not a path.") from None
    return {"accelerator_config": json.dumps(config | {"gradient_accumulation_kwargs": {"sync_each_batch": True}})}


def _read(text: str | None) -> dict[str, Any]:
    try:
        content = yaml.safe_load(text or "{}")
    except yaml.YAMLError as error:
        raise InputError(f"production.config is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or not isinstance(content.get("fsdp_config") or {}, dict):
        raise InputError("production.config must hold `key: value` lines, and so must its fsdp_config section.")
    return content


def _config(run: Run, theirs: dict[str, Any]) -> dict[str, Any]:
    hardware, layout = run.job.hardware, run.layout
    on_cpu = hardware.device.kind == "cpu"
    replicated = "NO" if hardware.world_size == 1 else "MULTI_CPU" if on_cpu else "MULTI_GPU"
    config = {key: value for key, value in theirs.items() if key not in _CONFLICTING} | {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if layout.zero_stage else replicated,
        "mixed_precision": "no" if run.job.precision == "fp32" else run.job.precision,
        "use_cpu": on_cpu,
        "num_machines": hardware.num_nodes,
        "num_processes": hardware.world_size,
        "rdzv_backend": "static",
    }
    if layout.zero_stage:
        fsdp = theirs.get("fsdp_config") or {}
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_state_dict_type": fsdp.get("fsdp_state_dict_type", "FULL_STATE_DICT"),  # otherwise no model is saved
            "fsdp_cpu_ram_efficient_loading": fsdp.get("fsdp_cpu_ram_efficient_loading", False),
            **{key: fsdp[key] for key in _KEPT_OF_FSDP if key in fsdp},
            "fsdp_reshard_after_forward": layout.zero_stage == 3,
            "fsdp_activation_checkpointing": False,  # the Trainer's argument turns it on, and only one may
            "fsdp_offload_params": layout.offload == OFFLOAD_ALL,
        }
    return config
