"""Handles the user's options that Megatron accepts only with some layouts.

An option that affects only speed is left out where it cannot run, along with those that depend on it. An option that
affects what the model learns is never left out, and rules out those layouts instead.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from hpsearch.core.fp8 import not_recomputable
from hpsearch.core.layout import Layout
from hpsearch.core.options import LAYERNORM, MOE_ACT
from hpsearch.trainers import mcore
from hpsearch.trainers.mcore.speedups import DEFAULT_FP8_RECIPE, uses_fsdp
from hpsearch.trainers.merging import Values, matches, merge_options, option_texts

Options = Mapping[str, str]  # the words after each option's name

# These options are other ways to set what the layout sets, so they are removed.
_CONFLICTING = (
    "recompute-.*|checkpoint-activations|distribute-saved-activations|moe-layer-recompute"
    "|num-layers-per-virtual-pipeline-stage|decoder-(first|last)-pipeline-num-layers|account-for-.*-in-pipeline-split"
    "|microbatch-group-size-per-virtual-pipeline-stage|(expert-)?num-distributed-optimizer-instances"
    "|(expert-)?tensor-parallel-num-(weight|sequence)-shards|(expert-)?data-parallel-sharding-strategy"
    "|eval-micro-batch-size|cuda-graph-(scope|modules)|(enable|external)-cuda-graph|moe-enable-deepep"
    "|use-(torch-fsdp2|custom-fsdp)|torch-fsdp2-.*|ckpt-format torch_dcp"
)
_CHANGING_SHAPES = "sft|(hybrid|dynamic)-context-parallel|use-varlen-dataset|sequence-packing-scheduler"
_WITHOUT_ENGINE = "transformer-impl local"
_KERNELS_OFF = f"no-(gradient-accumulation|bias-swiglu)-fusion|attention-backend (unfused|local)|{_WITHOUT_ENGINE}"
_PADDING = "moe-pad-expert-input-to-capacity"
_SPEED_UPS = (
    *("tp-comm-overlap", "overlap-grad-reduce", "overlap-moe-expert-parallel-comm", "moe-shared-expert-overlap"),
    *("cuda-graph-impl", "moe-token-dispatcher-type", "moe-flex-dispatcher-backend", "use-megatron-fsdp"),
    *("data-parallel-sharding-strategy", "recompute-granularity", "recompute-modules", "delay-wgrad-compute"),
)


@dataclass(frozen=True)
class _Condition:
    option: str  # a pattern for its name, or for its name, a space and its value
    needs: str
    is_met: Callable[[Layout, Options], bool]
    dependents: str = ""


def _is_sharded(layout: Layout, theirs: Options) -> bool:
    return mcore.shards_optimizer(layout)


def _number(theirs: Options, name: str, default: int) -> int:
    return int(text) if (text := theirs.get(name, "")).isdigit() else default


def _splits_cp(layout: Layout, theirs: Options) -> bool:
    sizes = theirs["hierarchical-context-parallel-sizes"].split()
    return all(map(str.isdigit, sizes)) and math.prod(map(int, sizes)) == layout.cp


def _suits_the_ramp(layout: Layout, theirs: Options) -> bool:
    sizes = (int(size) for size in theirs["rampup-batch-size"].split()[:2] if size.isdigit())
    return all(size % (layout.dp * layout.mbs) == 0 for size in sizes)


def _has_layers_for_bf16(layout: Layout, theirs: Options) -> bool:
    most = max(_number(theirs, f"num-layers-at-{end}-in-bf16", 1) for end in ("start", "end"))
    return most <= sum(layout.stage_layers) // layout.pp


_FOR_SPEED = (
    _Condition("fp[48]-param-gather", "a sharded optimizer", _is_sharded, "reuse-grad-buf-for-mxfp8-param-ag"),
    _Condition(
        "overlap-param-gather-with-optimizer-step",
        "virtual stages, and DP overlap with a sharded optimizer",
        lambda layout, _: bool(layout.vp > 1 and layout.dp_overlap and layout.zero_stage),
    ),
    _Condition(
        "(megatron-)?fsdp-.*|keep-fp8-transpose-cache|init-model-with-meta-device|ckpt-format fsdp_dtensor",
        "Megatron-FSDP",
        lambda layout, _: uses_fsdp(layout),
    ),
    _Condition(
        "megatron-fsdp-grad-comm-dtype (bf|fp)16",
        "gradients that are summed in bf16",
        lambda _, theirs: "grad-reduce-in-bf16" in theirs or theirs.get("megatron-fsdp-main-grads-dtype") == "bf16",
    ),
    _Condition(
        "outer-dp-sharding-strategy|enable-full-sharding-in-hsdp",
        "ZeRO 3 in groups",
        lambda layout, _: layout.zero_stage == 3 and layout.zero_copies > 1,
    ),
    _Condition("use-precision-aware-optimizer", "a sharded optimizer", _is_sharded),
    _Condition("defer-embedding-wgrad-compute", "a pipeline", lambda layout, _: layout.pp > 1),
    _Condition("overlap-p2p-communication-warmup-flush", "virtual stages", lambda layout, _: layout.vp > 1),
    _Condition(
        "no-overlap-p2p-communication",
        "a PP above 2 under virtual stages",
        lambda layout, _: layout.vp == 1 or layout.pp > 2,
    ),
    _Condition("ep-overlap-.*", "EP overlap", lambda layout, _: bool(layout.ep_overlap)),
    _Condition(
        "overlap-dispatch-backward-with-experts-wgrad",
        "a layout without EP overlap",
        lambda layout, _: not layout.ep_overlap,
    ),
    _Condition("hybrid-context-parallel", "a layout without a pipeline", lambda layout, _: layout.pp == 1),
    _Condition(
        "moe-(flex-dispatcher-num|deepep|hybridep)-.*", "that dispatcher", lambda layout, _: layout.dispatcher > 0
    ),
    _Condition(
        "moe-router-padding-for-.*",
        "a layout without CUDA graphs, or DeepEP or HybridEP",
        lambda layout, _: not layout.cuda_graphs or layout.dispatcher > 0,
    ),
    _Condition(
        "cpu-offloading-num-layers [1-9][0-9]*",
        "a layout without a pipeline or recomputation",
        lambda layout, _: layout.pp == 1 and not (layout.act_ckpt_layers or layout.recompute),
    ),
    _Condition("hierarchical-context-parallel-sizes", "a CP that is their product", _splits_cp, r"cp-comm-type .*\+.*"),
    _Condition(
        "eval-global-batch-size",
        "a multiple of DP x MBS",
        lambda layout, theirs: _number(theirs, "eval-global-batch-size", 0) % (layout.dp * layout.mbs) == 0,
    ),
)
_FOR_LEARNING = (
    _Condition(
        "(main-grads|main-params|exp-avg|exp-avg-sq)-dtype (?!fp32).*|optimizer-cpu-offload",
        "a sharded optimizer",
        _is_sharded,
    ),
    _Condition("rampup-batch-size", "a DP x MBS that divides its first batch and its step", _suits_the_ramp),
    _Condition("first-last-layers-bf16", "those layers to lie within the end stages", _has_layers_for_bf16),
    _Condition(
        f"{_CHANGING_SHAPES}|{_WITHOUT_ENGINE}",
        "a layout without CUDA graphs or TP overlap",
        lambda layout, _: not (layout.cuda_graphs or layout.tp_overlap),
    ),
    _Condition(
        _WITHOUT_ENGINE,
        "a layout without EP overlap or a recomputed layernorm or moe_act",
        lambda layout, _: not (layout.ep_overlap or layout.recompute & (LAYERNORM | MOE_ACT)),
    ),
    _Condition(
        "fp8-format",  # whatever precision the search is for
        "an --fp8-recipe other than delayed, when layernorm or moe_act is recomputed",
        lambda layout, theirs: not layout.recompute & not_recomputable(theirs.get("fp8-recipe", DEFAULT_FP8_RECIPE)),
    ),
    _Condition("cpu-offloading-num-layers [1-9][0-9]*", "no CUDA graphs", lambda layout, _: not layout.cuda_graphs),
    _Condition(
        "ckpt-format (?!fsdp_dtensor|torch_dcp).*|pretrained-checkpoint|finetune|optimizer (?!adam|sgd).*"
        "|(hybrid|dynamic)-context-parallel|check-weight-hash-across-dp-replicas-interval|moe-single-grouped-.*",
        "ZeRO 0 or 1, and not with Megatron-FSDP",
        lambda layout, _: not uses_fsdp(layout),
    ),
    _Condition(
        "mtp-num-layers [1-9][0-9]*",
        "a pipeline and one such layer, where EP is overlapped",
        lambda layout, theirs: not layout.ep_overlap or (layout.pp > 1 and theirs["mtp-num-layers"] == "1"),
    ),
    _Condition(
        "moe-router-topk-limited-devices",
        "your own EP, since that decides how tokens are routed",
        lambda layout, theirs: layout.ep == _number(theirs, "expert-model-parallel-size", 1),
    ),
)


def fitted_to(layout: Layout, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments that can stay, and a note for each one that cannot."""
    kept, notes = merge_options(arguments, {}, _CONFLICTING), []
    for condition in _FOR_SPEED:
        theirs = option_texts(tuple(kept))
        if (broken := _among(theirs, condition.option)) and not condition.is_met(layout, theirs):
            gone = dict.fromkeys([*broken, *_among(theirs, condition.dependents)])
            kept = merge_options(kept, gone)
            others = "".join(f" So is --{name}." for name in list(gone)[1:])
            notes.append(f"Your --{broken[0]} is left out, since it needs {condition.needs}.{others}")
    return kept, notes


def overruled(theirs: Options, ours: Values) -> list[str]:
    """Returns notes on the user's speed-ups that the layout sets differently."""
    launched = option_texts(tuple(merge_options((), ours)))
    others = [name for name in _SPEED_UPS if name in theirs and name in ours]
    others = [name for name in others if name not in launched or {*theirs[name].split()} != {*launched[name].split()}]
    others += _among(theirs, "recompute-activations|moe-layer-recompute")
    quoted = ", ".join(f"--{name} {theirs[name]}".strip() for name in others)
    is_padded = "moe-expert-capacity-factor" in theirs and _PADDING in launched.keys() - theirs.keys()
    padding = f"--{_PADDING} is added, as the predictions assume. It drops no extra tokens."
    return [f"This layout changes or drops your {quoted}."] * bool(others) + [padding] * is_padded


def warnings(theirs: Options) -> list[str]:
    """Returns the warnings that apply to every layout."""
    replaced = [
        f"your --{name} is left out, since only Megatron-FSDP is searched."
        for name in _among(theirs, "use-torch-fsdp2")
    ]
    slower = (f"--{name} {theirs[name]}".strip() for name in _among(theirs, _KERNELS_OFF))
    return replaced + [f"your {option} turns off kernels that the predictions assume." for option in slower]


def lacks_engine(theirs: Options) -> bool:
    return bool(_among(theirs, _WITHOUT_ENGINE))


def lacks(layout: Layout, theirs: Options) -> str | None:
    for name, condition in _conditions_on(tuple(theirs.items())):
        if not condition.is_met(layout, theirs):
            return f"accepts your --{name} only with {condition.needs}"
    return None


@lru_cache(maxsize=16)
def _conditions_on(theirs: tuple[tuple[str, str], ...]) -> list[tuple[str, _Condition]]:
    """The conditions that these options put on every layout, each with the option that does."""
    return [(found[0], one) for one in _FOR_LEARNING if (found := _among(dict(theirs), one.option))]


def _among(theirs: Options, pattern: str) -> list[str]:
    return [name for name, text in theirs.items() if matches(pattern, name, text)]
