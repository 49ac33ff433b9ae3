"""A layout's speed-ups and a job's numerics as megatron-core settings, and the limits on them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from hpsearch.core import options
from hpsearch.core.fp8 import not_recomputable
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Version
from hpsearch.core.space import Space
from hpsearch.models.blocks import LatentAttention
from hpsearch.trainers.limits import with_forced_balance
from hpsearch.trainers.mcore.parts import blocks_of, is_hybrid, kind_of
from hpsearch.trainers.merging import Values

TUNED = frozenset({"etp", "zero_group", "dispatcher", "recompute", "cuda_graphs"})
TUNED |= {"tp_overlap", "dp_overlap", "ep_overlap"}
SHARDING = {2: "optim_grads", 3: "optim_grads_params"}  # Megatron-FSDP's names of these ZeRO stages
FSDP_FORMAT, FSDP_SINCE = "fsdp_dtensor", Version(0, 17)
DEFAULT_FP8_RECIPE = "delayed"
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"

_BLACKWELL = re.compile(r"\bG?B[123]00\b|Blackwell")
_RENAMES_GRAPHS = _OVERLAPS_ANY_PREDICTION = Version(0, 18)
_GPUS_ON_A_SWITCH = 8


def uses_fsdp(layout: Layout) -> bool:
    return layout.zero_stage in SHARDING


def of_model(job: Job, layout: Layout, release: Version) -> Values:
    """Returns the model's settings. None and False mean that a setting must be off, whatever the user had."""
    count, modules = layout.act_ckpt_layers, KNOBS["recompute"].spelled(layout.recompute)
    return {
        "recompute_granularity": "full" if count else "selective" if layout.recompute else None,
        "recompute_method": "block" if count else None,
        "recompute_num_layers": count or None,
        "recompute_modules": str(modules).split("+") if layout.recompute else None,
        "tp_comm_overlap": bool(layout.tp_overlap),
        **_graphs(job, layout, release),
        **(_of_experts(job, layout) if job.model.num_experts else {}),
    }


def always_on(job: Job) -> Values:
    """Turns on the kernels that every prediction assumes, and that some releases leave off."""
    # These kernels need Ampere or later.
    if not (job.model.num_experts and (device := job.hardware.device).flash_attention):
        return {}
    return {"moe_grouped_gemm": True, "moe_permute_fusion": device.kind == "cuda"}


def of_data_parallelism(job: Job, layout: Layout) -> Values:
    # By default FSDP sums gradients in 16 bits, which 0.21 refuses together with its own default of fp32.
    sums = {"megatron_fsdp_main_grads_dtype": job.numerics.gradient_precision or "fp32"}
    return {
        **(sums if uses_fsdp(layout) else {}),
        "use_megatron_fsdp": uses_fsdp(layout),
        "data_parallel_sharding_strategy": SHARDING.get(layout.zero_stage),
        "num_distributed_optimizer_instances": layout.zero_copies,
        "overlap_grad_reduce": bool(layout.dp_overlap),
        "overlap_param_gather": bool(layout.dp_overlap and layout.zero_stage),
    }


def of_optimizer(job: Job) -> Values:
    """Returns only the optimizer settings that the user has stated."""
    numerics = job.numerics
    moments = ("exp_avg_dtype", "exp_avg_sq_dtype") if numerics.optimizer_precision else ()
    aware = {"use_precision_aware_optimizer": True} if numerics.is_precision_aware else {}
    return {**aware, **dict.fromkeys(moments, numerics.optimizer_precision)}


def environment(job: Job, layout: Layout) -> dict[str, str]:
    values, device = {}, job.hardware.device
    if _needs_many_connections(layout):
        values[CONNECTIONS] = "32"
    # Megatron requires it before Blackwell, and later GPUs are only slowed by it.
    elif layout.tp * layout.cp > 1 and not _is_blackwell(job):
        values[CONNECTIONS] = "1"
    if layout.tp_overlap and ("fp8" not in device.peak_tflops or job.hardware.domain < _GPUS_ON_A_SWITCH):
        values["UB_SKIPMC"] = "1"  # Transformer Engine fails without multicast, which needs Hopper's NVSwitch
    if options.NO_GRAPHS < layout.cuda_graphs < options.FULL_GRAPH:
        values["NCCL_GRAPH_REGISTER"] = "0"  # Megatron requires it with expandable segments
    return values


def warnings(job: Job, layout: Layout) -> list[str]:
    said = {
        f"this layout uses Megatron-FSDP, which needs megatron-core {FSDP_SINCE} or later. "
        f"Its checkpoints are {FSDP_FORMAT}, "
        "so convert any checkpoint in another format. To avoid FSDP, search with 'zero=[0,1]'.": uses_fsdp(layout),
        "a CUDA graph of the whole step turns off the check for NaN.": layout.cuda_graphs == options.FULL_GRAPH,
    }
    return [warning for warning, applies in said.items() if applies] + with_forced_balance(job)


def lacks(job: Job, layout: Layout, release: Version, caps_ranks: bool = False) -> str | None:
    """Returns why a layout's speed-ups cannot run, as a phrase that completes "it ...".

    `caps_ranks` says that the user's command limits the tokens that each rank gets.
    """
    if caps_ranks and layout.dispatcher != options.HYBRIDEP:
        return "supports your rank capacity factor only with the hybridep dispatcher"
    if job.numerics.is_precision_aware and layout.has_replicas and not layout.zero_stage:
        return "has a precision-aware optimizer only when the optimizer is sharded"
    if (
        layout.dispatcher == options.DEEPEP
        and job.numerics.expert_capacity
        and layout.cuda_graphs > options.ROUTER_GRAPHS
    ):
        return "cannot pad to an expert_capacity with deepep, and a CUDA graph of the experts needs that padding"
    return (
        (_lacks_fsdp(job, layout) if uses_fsdp(layout) else None)
        or (_lacks_recompute(job, layout) if layout.recompute else None)
        or (_lacks_graphs(job, layout, release, caps_ranks) if layout.cuda_graphs else None)
        or (_lacks_tp_overlap(job, layout) if layout.tp_overlap else None)
        or (_lacks_ep_overlap(job, layout, release) if layout.ep_overlap else None)
    )


def narrowed(job: Job, space: Space, theirs: Mapping[str, int]) -> Space:
    if _lacks_any_tp_overlap(job):  # ruling it out now makes a large plan quicker
        space = replace(space, absent=space.absent | {"tp_overlap"})
    is_asked_for = space["zero_stage"] or space["ep"] or "zero_stage" in theirs
    return space if is_asked_for or not job.model.num_experts else replace(space, rules=(*space.rules, _is_untried))


def _is_untried(job: Job, layout: Layout) -> str | None:
    """Excludes FSDP for experts without EP, which the cost model favours at large micro-batches without evidence."""
    if uses_fsdp(layout) and layout.ep == 1:
        return "no published run has Megatron-FSDP for experts without EP; list zero_stages to try it"
    return None


def _is_blackwell(job: Job) -> bool:
    return _BLACKWELL.search(job.hardware.device.name) is not None


def _needs_many_connections(layout: Layout) -> bool:
    return uses_fsdp(layout) or bool(layout.ep_overlap)


def _is_plain_decoder(job: Job) -> bool:
    return kind_of(job.model) == "gpt" and not is_hybrid(job.model)


def _of_experts(job: Job, layout: Layout) -> Values:
    blocks, capacity = blocks_of(job.model), job.numerics.expert_capacity
    can_pad = layout.dispatcher != options.DEEPEP
    has_biases = blocks.mlp.bias or blocks.attention.qkv_bias  # a CUDA graph cannot delay their gradients
    return {
        "moe_token_dispatcher_type": "flex" if layout.dispatcher else "alltoall",
        "moe_flex_dispatcher_backend": options.DISPATCHERS[layout.dispatcher] if layout.dispatcher else None,
        "overlap_moe_expert_parallel_comm": bool(layout.ep_overlap),
        "delay_wgrad_compute": bool(layout.ep_overlap) and not has_biases,
        **({"moe_shared_expert_overlap": False} if _forbids_shared_expert_overlap(layout) else {}),
        **({"moe_expert_capacity_factor": capacity, "moe_pad_expert_input_to_capacity": can_pad} if capacity else {}),
        **({"moe_router_force_load_balancing": True} if job.forces_balance else {}),
    }


def _forbids_shared_expert_overlap(layout: Layout) -> bool:
    return bool(layout.ep_overlap or layout.dispatcher or layout.recompute & options.SHARED_EXPERTS)


def _graphs(job: Job, layout: Layout, release: Version) -> Values:
    """Returns the CUDA graph settings. Every release still accepts the older name, cuda_graph_scope."""
    key, modules = "cuda_graph_scope" if release < _RENAMES_GRAPHS else "cuda_graph_modules", _graphed(job, layout)
    if layout.cuda_graphs < options.FULL_GRAPH:
        return {"cuda_graph_impl": "transformer_engine" if modules else None, key: modules or None}
    if release < _RENAMES_GRAPHS:
        return {"cuda_graph_impl": "local", key: ["full_iteration"]}
    return {"cuda_graph_impl": "full_iteration", key: None}


def _graphed(job: Job, layout: Layout) -> list[str]:
    blocks, of_layers = blocks_of(job.model), layout.cuda_graphs == options.LAYER_GRAPHS
    is_whole = bool(blocks.experts and of_layers and job.numerics.expert_capacity)  # padding fixes its shapes
    captured = {
        "attn": of_layers,
        "mamba": of_layers and blocks.mamba,
        "mlp": of_layers and not blocks.experts,  # an MoE model's few dense layers are not worth capturing
        "moe": is_whole,
        **dict.fromkeys(("moe_router", "moe_preprocess"), layout.cuda_graphs and blocks.experts and not is_whole),
    }
    return [module for module, is_captured in captured.items() if is_captured]


def _lacks_fsdp(job: Job, layout: Layout) -> str | None:
    if layout.pp > 1:
        return f"cannot combine ZeRO stage {layout.zero_stage} with a pipeline"
    if not _is_plain_decoder(job) or job.precision in ("fp16", "fp32") or job.hardware.device.kind != "cuda":
        return f"has ZeRO stage {layout.zero_stage} only for decoders without Mamba, on GPUs, in bf16 or below"
    if layout.cuda_graphs or layout.ep_overlap:
        return f"cannot be launched by hpsearch with CUDA graphs or EP overlap under ZeRO stage {layout.zero_stage}"
    return None


def _lacks_recompute(job: Job, layout: Layout) -> str | None:
    if job.precision == "fp8" and layout.recompute & not_recomputable(job.numerics.fp8_recipe or DEFAULT_FP8_RECIPE):
        return "cannot recompute layernorm or moe_act under delayed scaling, its default for fp8"
    if layout.recompute & options.MOE_ACT and not always_on(job):
        return "recomputes moe_act only with grouped kernels, which need Ampere"
    return None


def _lacks_graphs(job: Job, layout: Layout, release: Version, caps_ranks: bool) -> str | None:
    has_experts, capacity = job.model.num_experts > 0, job.numerics.expert_capacity
    if kind_of(job.model) != "gpt" or job.hardware.device.is_mesh:
        return "can be launched by hpsearch with CUDA graphs only for decoders on NVIDIA's GPUs"
    if layout.recompute & (options.CORE_ATTN | options.MLP | options.MOE):
        return "cannot be launched by hpsearch with CUDA graphs where core_attn, mlp or moe is recomputed"
    if layout.cuda_graphs == options.ROUTER_GRAPHS and not has_experts:
        return "has no router to capture in a CUDA graph for this model"
    if layout.cuda_graphs == options.FULL_GRAPH and has_experts and not (capacity or caps_ranks):
        return (
            "captures an MoE model's whole step in a CUDA graph only with an expert_capacity, "
            "or your own rank capacity factor"
        )
    if layout.cuda_graphs == options.FULL_GRAPH and layout.ep > 1 and release < _RENAMES_GRAPHS:
        return f"captures a whole step in a CUDA graph under EP only from megatron-core {_RENAMES_GRAPHS} on"
    if layout.ep_overlap and capacity and layout.cuda_graphs > options.ROUTER_GRAPHS:
        return "cannot overlap EP when the experts are in a CUDA graph"
    return None


def _lacks_tp_overlap(job: Job, layout: Layout) -> str | None:
    if _needs_many_connections(layout) and not _is_blackwell(job):
        return "needs one CUDA connection for TP overlap before Blackwell, and several for FSDP and EP overlap"
    return _lacks_any_tp_overlap(job)


def _lacks_any_tp_overlap(job: Job) -> str | None:
    if kind_of(job.model) != "gpt":
        return "can be launched by hpsearch with TP overlap only for decoders"
    if job.model.prediction or isinstance(blocks_of(job.model).attention, LatentAttention):
        return "turns TP overlap off for latent attention and multi-token prediction"
    if job.precision in ("fp16", "fp32", "nvfp4") or job.numerics.fp8_recipe == "blockwise":
        return "can be launched by hpsearch with TP overlap only in bf16, mxfp8, and fp8 that is not blockwise"
    return None


def _lacks_ep_overlap(job: Job, layout: Layout, release: Version) -> str | None:
    further = len(job.model.prediction)
    if not _is_plain_decoder(job) or job.precision == "fp32":
        return "overlaps EP only for decoders without Mamba, in 16 bits or less"
    if further > 1:
        return "cannot be launched by hpsearch with EP overlap and several layers of multi-token prediction"
    if further and layout.pp == 1 and release < _OVERLAPS_ANY_PREDICTION:
        return (
            "needs a pipeline to overlap EP with multi-token prediction, "
            f"before megatron-core {_OVERLAPS_ANY_PREDICTION}"
        )
    return None
