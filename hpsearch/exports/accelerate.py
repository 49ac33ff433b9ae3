"""Accelerate's YAML, for DDP or FSDP2, with the Trainer arguments that agree with it."""

import json
from typing import Any

import yaml

from hpsearch.core.errors import InputError
from hpsearch.exports import trainer_arguments
from hpsearch.exports.merging import option_values, split_command
from hpsearch.exports.script import MASTER_ADDR, MASTER_PORT, NODE_RANK, Script, beside_script
from hpsearch.exports.target import Run, Target, lacks_axes, lacks_checkpoint_interval

_FILE = "accelerate.yaml"
_RIVALS = ("deepspeed_config", "megatron_lm_config", "parallelism_config", "fsdp_config", "gpu_ids")
# Their others either conflict with the layout, or are FSDP 1's.
_KEPT_OF_FSDP = ("fsdp_auto_wrap_policy", "fsdp_transformer_layer_cls_to_wrap", "fsdp_min_num_params")


def _render(run: Run) -> Script:
    command, hardware = split_command(run.recipe.command), run.job.hardware
    more = {}
    if run.layout.zero_stage >= 2:  # left alone, the Trainer holds whole gradients between micro-batches
        more["accelerator_config"] = _syncing_each_batch(option_values(command.arguments).get("accelerator-config"))
    meeting = ("--machine_rank", NODE_RANK, "--main_process_ip", MASTER_ADDR, "--main_process_port", MASTER_PORT)
    start = command.start("accelerate", "launch", "--config_file", beside_script(_FILE), *meeting)
    return Script(
        # On CPUs, `accelerate launch` silently starts one process.
        words=[
            *(start if hardware.device.kind == "cuda" else command.torchrun(hardware)),
            *trainer_arguments.program_with_arguments(run, command, more),
        ],
        files={_FILE: yaml.safe_dump(_config(run, _read(run.recipe.config)), sort_keys=False)},
        usage="" if command.program else trainer_arguments.USAGE,
        warnings=trainer_arguments.batch_warnings(run, command),
    )


def _syncing_each_batch(theirs: str | None) -> str:
    try:
        config = dict(json.loads(theirs or "{}"))
    except (ValueError, TypeError):
        raise InputError("production.command is not allowed: write --accelerator_config as JSON, not a path.") from None
    return json.dumps(config | {"gradient_accumulation_kwargs": {"sync_each_batch": True}})


def _read(text: str | None) -> dict[str, Any]:
    try:
        content = yaml.safe_load(text or "{}")
    except yaml.YAMLError as error:
        raise InputError(f"production.config is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or not isinstance(content.get("fsdp_config") or {}, dict):
        raise InputError("production.config must hold `key: value` lines, as must its fsdp_config.")
    return content


def _config(run: Run, theirs: dict[str, Any]) -> dict[str, Any]:
    hardware, layout = run.job.hardware, run.layout
    on_cpu = hardware.device.kind == "cpu"
    replicated = "NO" if hardware.world_size == 1 else "MULTI_CPU" if on_cpu else "MULTI_GPU"
    config = {key: value for key, value in theirs.items() if key not in _RIVALS} | {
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
            "fsdp_state_dict_type": fsdp.get("fsdp_state_dict_type", "SHARDED_STATE_DICT"),
            "fsdp_cpu_ram_efficient_loading": fsdp.get("fsdp_cpu_ram_efficient_loading", False),
            **{key: fsdp[key] for key in _KEPT_OF_FSDP if key in fsdp},
            "fsdp_reshard_after_forward": layout.zero_stage == 3,
            "fsdp_activation_checkpointing": False,  # the Trainer's argument does that, and both must not
            "fsdp_offload_params": False,
        }
    return config


def _lacks(run: Run) -> str | None:
    layout = run.layout
    if layout.zero_stage and run.job.hardware.device.kind == "cpu":
        return "silently runs DDP on CPUs when it is asked for FSDP"
    if layout.zero_stage == 1 and run.micro_batches > 1:
        return "has no ZeRO stage 1"
    # Its TP and CP need changes to the training script.
    return lacks_axes(layout, "tp", "pp", "cp", "ep") or lacks_checkpoint_interval(layout)


TARGET = Target(
    name="Accelerate",
    version="1.16, under transformers 5.27",
    profile="accelerate",
    render=_render,
    lacks=_lacks,
    lacks_job=trainer_arguments.lacks_job,
    takes_config=True,
)
