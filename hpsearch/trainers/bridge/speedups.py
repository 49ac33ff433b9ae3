"""Writes Bridge's overrides for speed-ups and numerics, and reads the user's under megatron-core's names."""

from collections.abc import Mapping
from dataclasses import replace

from hpsearch.core import options
from hpsearch.core.job import Job
from hpsearch.core.recipe import Version
from hpsearch.trainers.base import Run
from hpsearch.trainers.mcore import speedups
from hpsearch.trainers.merging import Values

CORE = Version(0, 18)  # the oldest megatron-core release with the names that Bridge uses

_PRESETS = {
    "bf16": "bf16_mixed",
    "fp16": "fp16_mixed",
    "mxfp8": "bf16_with_mxfp8_mixed",
    "nvfp4": "bf16_with_nvfp4_mixed",
}
_SCALINGS = {"tensorwise": "current", "delayed": "delayed", "blockwise": "subchannel"}
_DTYPES = {
    name: {"_target_": f"torch.{dtype}", "_call_": False} for name, dtype in (("bf16", "bfloat16"), ("fp32", "float32"))
}
_SUMS_IN_FP32 = "mixed_precision.grad_reduce_in_fp32"
_OVERLAPS = (
    *("tp_comm_overlap", "overlap_moe_expert_parallel_comm", "delay_wgrad_compute"),
    *("overlap_grad_reduce", "overlap_param_gather", "overlap_p2p_comm", "batch_p2p_comm"),
)
# The values that turn a setting off where the config does not accept null.
_OFF: Values = {
    "cuda_graph_impl": "none",
    "cuda_graph_modules": [],
    "data_parallel_sharding_strategy": "no_shard",
}


def as_launched(job: Job) -> Job:
    """Fills in Bridge's default fp8 recipe, which is current scaling."""
    is_open = job.precision == "fp8" and not job.numerics.fp8_recipe
    return replace(job, numerics=replace(job.numerics, fp8_recipe="tensorwise")) if is_open else job


def preset_of(job: Job) -> str | None:
    scaling = as_launched(job).numerics.fp8_recipe
    return f"bf16_with_fp8_{_SCALINGS[scaling]}_scaling_mixed" if scaling else _PRESETS.get(job.precision)


def overrides(run: Run, stated: Mapping[str, str]) -> Values:
    job, layout = run.job, run.layout
    model = {**speedups.always_on(job), **speedups.of_model(job, layout, CORE)}
    model |= {"overlap_p2p_comm": layout.vp > 1, "batch_p2p_comm": layout.vp == 1}
    model |= {"init_model_with_meta_device": layout.zero_stage == 3, "cuda_graph_scope": None}
    ddp = speedups.of_data_parallelism(job, layout)
    values = {
        f"{section}.{key}": _OFF.get(key) if value is None else value
        for section, own in {"model": model, "ddp": ddp, "optimizer": speedups.of_optimizer(job)}.items()
        for key, value in own.items()
    }
    # Where the recipe has null, a dtype's bare name would stay a string.
    values |= {key: _DTYPES[str(value)] for key, value in values.items() if key.endswith("_dtype")}
    # A recipe's comm_overlap wins over those sections, but most recipes have none to override.
    if any(key.startswith("comm_overlap.") for key in stated):
        values |= {f"comm_overlap.{key}": {**model, **ddp}.get(key, False) for key in _OVERLAPS}
    else:
        values |= {"comm_overlap": None, "optimizer.overlap_param_gather": ddp["overlap_param_gather"]}
    if speedups.uses_fsdp(layout) or stated.get("checkpoint.ckpt_format") == speedups.FSDP_FORMAT:
        values["checkpoint.ckpt_format"] = speedups.FSDP_FORMAT if speedups.uses_fsdp(layout) else "torch_dist"
    if "dist.use_megatron_fsdp" in stated:
        values["dist.use_megatron_fsdp"] = speedups.uses_fsdp(layout)
    if layout.cuda_graphs:
        values |= {"model.use_te_rng_tracker": True, "rng.te_rng_tracker": True}
    if layout.cuda_graphs == options.FULL_GRAPH:
        values |= {"rerun_state_machine.check_for_nan_in_loss": False, "ddp.check_for_nan_in_grad": False}
    if _has_own_precision(stated):
        gradients, scaling = job.numerics.gradient_precision, job.numerics.fp8_recipe
        values |= {_SUMS_IN_FP32: gradients == "fp32"} if gradients else {}
        values |= {"mixed_precision.fp8_recipe": scaling} if scaling else {}
    return values


def environment(run: Run) -> dict[str, str]:
    """Each recipe sets the CUDA connections for its GPU, so we override them only where a speed-up needs it."""
    layout, values = run.layout, speedups.environment(run.job, run.layout)
    is_needed = layout.tp_overlap or layout.ep_overlap or speedups.uses_fsdp(layout)
    return {name: value for name, value in values.items() if is_needed or name != speedups.CONNECTIONS}


def lacks_numerics(job: Job, stated: Mapping[str, str]) -> str | None:
    if job.numerics.gradient_precision == "bf16" and not _has_own_precision(stated):
        return (
            f"has no preset that sums gradients in bf16, so it needs your production.command with {_SUMS_IN_FP32}=false"
        )
    return None


def as_settings(job: Job, stated: Mapping[str, str]) -> dict[str, str]:
    preset = stated.get("mixed_precision", "")
    scaling = next((recipe for recipe, word in _SCALINGS.items() if f"_{word}_scaling" in preset), None)
    named = {name: "on" for name in ("fp4", "fp8") if name in preset}
    named["fp8_recipe"] = "mxfp8" if "mxfp8" in preset else scaling or "tensorwise" * (job.precision == "fp8")
    ignored = ("ddp.grad_reduce_in_fp32",)  # mixed_precision overrides it
    return named | {key.rpartition(".")[2]: text.lower() for key, text in stated.items() if key not in ignored}


def _has_own_precision(stated: Mapping[str, str]) -> bool:
    """Returns whether the user sets a key in mixed_precision, which proves that it is a section and not a preset."""
    return any(key.startswith("mixed_precision.") for key in stated)
