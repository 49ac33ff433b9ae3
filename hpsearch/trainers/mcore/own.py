"""Reads the speed-ups and numerics of the user's own command, under megatron-core's config names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import cast, get_args

from hpsearch.core import options
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.numerics import Fp8Recipe, Numerics
from hpsearch.core.recipe import Recipe
from hpsearch.core.units import Precision
from hpsearch.trainers.base import OwnSettings
from hpsearch.trainers.deep_ep import installed_libraries
from hpsearch.trainers.mcore.speedups import SHARDING

Texts = Mapping[str, str]  # the values are in lower case, and a switch that is on has "true"


def own_settings(job: Job, recipe: Recipe, theirs: Texts) -> OwnSettings:
    knobs = {name: value for name, value in _knobs(job, theirs).items() if value}
    used = KNOBS["dispatcher"].libraries.get(knobs.get("dispatcher", options.ALLTOALL))
    installed = installed_libraries(recipe, deepep="Buffer", hybridep="HybridEPBuffer")
    return OwnSettings(
        precision=_precision(theirs),
        numerics=_numerics(theirs),
        balance="forced" if theirs.get("moe_router_force_load_balancing") == "true" else None,
        knobs=knobs,
        libraries=frozenset(filter(None, [used, *installed])),
    )


def _precision(theirs: Texts) -> Precision | None:
    if _words(theirs, "fp4"):
        return "nvfp4"
    return ("mxfp8" if theirs.get("fp8_recipe") == "mxfp8" else "fp8") if _words(theirs, "fp8") else None


def _numerics(theirs: Texts) -> Numerics:
    def is_narrow(name: str) -> bool:
        return theirs.get(name, "").endswith(("bf16", "bfloat16"))

    sums_in_bf16 = theirs.get("grad_reduce_in_fp32") == "false"
    sums_in_bf16 |= is_narrow("main_grads_dtype") or is_narrow("megatron_fsdp_main_grads_dtype")
    scaling = theirs.get("fp8_recipe")
    return Numerics(
        fp8_recipe=cast(Fp8Recipe, scaling) if scaling in get_args(Fp8Recipe) else None,
        gradient_precision="bf16" if sums_in_bf16 else None,
        optimizer_precision="bf16" if is_narrow("exp_avg_dtype") and is_narrow("exp_avg_sq_dtype") else None,
        precision_aware_optimizer=theirs.get("use_precision_aware_optimizer") == "true",
        expert_capacity=_number(theirs, "moe_expert_capacity_factor") or None,
    )


def _knobs(job: Job, theirs: Texts) -> dict[str, int]:
    tp, pp = (int(_number(theirs, f"{axis}_model_parallel_size")) or 1 for axis in ("tensor", "pipeline"))
    copies = int(_number(theirs, "num_distributed_optimizer_instances"))
    of_experts = {
        "etp": int(_number(theirs, "expert_tensor_parallel_size")),
        "dispatcher": _dispatcher(theirs),
        "ep_overlap": theirs.get("overlap_moe_expert_parallel_comm") == "true",
    }
    return {
        "zero_stage": _stage_of_fsdp(theirs),
        "zero_group": job.hardware.world_size // (tp * pp * copies) if copies > 1 else 0,
        "recompute": _recomputed(theirs),
        "cuda_graphs": _graphs(theirs),
        "tp_overlap": int(theirs.get("tp_comm_overlap") == "true"),
        **({name: int(value) for name, value in of_experts.items()} if job.model.num_experts else {}),
    }


def _stage_of_fsdp(theirs: Texts) -> int:
    strategy = theirs.get("data_parallel_sharding_strategy", SHARDING[3])
    stages = (stage for stage, name in SHARDING.items() if name == strategy)
    return next(stages, 0) if theirs.get("use_megatron_fsdp") == "true" else 0


def _dispatcher(theirs: Texts) -> int:
    backend = theirs.get("moe_flex_dispatcher_backend", "deepep")
    is_known = theirs.get("moe_token_dispatcher_type") == "flex" and backend in options.DISPATCHERS
    return options.DISPATCHERS.index(backend) if is_known else options.ALLTOALL


def _recomputed(theirs: Texts) -> int:
    is_selective = theirs.get("recompute_granularity") == "selective" or "recompute_activations" in theirs
    modules = (_words(theirs, "recompute_modules") or {"core_attn"}) if is_selective else set()
    modules |= {"moe"} if theirs.get("moe_layer_recompute") == "true" else set()
    return sum(1 << at for at, name in enumerate(options.RECOMPUTE_MODULES) if name in modules)


def _graphs(theirs: Texts) -> int:
    modules = _words(theirs, "cuda_graph_modules") | _words(theirs, "cuda_graph_scope")
    way = theirs.get("cuda_graph_impl", "none")
    if way == "none" and "true" not in (theirs.get("enable_cuda_graph"), theirs.get("external_cuda_graph")):
        return options.NO_GRAPHS
    if "full_iteration" in (way, *modules):
        return options.FULL_GRAPH
    return options.ROUTER_GRAPHS if modules and modules <= {"moe_router", "moe_preprocess"} else options.LAYER_GRAPHS


def _words(theirs: Texts, name: str) -> set[str]:
    return set(re.findall(r"\w+", theirs.get(name, ""))) - {"null"}


def _number(theirs: Texts, name: str) -> float:
    with suppress(ValueError):
        return number if 0 < (number := float(theirs.get(name, ""))) < 2**31 else 0
    return 0
