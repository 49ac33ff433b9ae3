"""The values that each knob takes under `auto`.

In each function, `chosen` is a layout in which the knobs that are chosen earlier are already set.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from hpsearch.core import options
from hpsearch.core.finetuning import NO_OFFLOAD, OFFLOAD_ALL, OFFLOAD_OPTIMIZER
from hpsearch.core.job import Job
from hpsearch.core.profile import Profile
from hpsearch.core.units import divisors

if TYPE_CHECKING:
    from hpsearch.core.knobs import Knobs

_FEWEST_TOKENS_UNDER_CP = 4096  # per rank, since context parallelism only helps with long sequences
_DOMAINS_IN_A_GROUP = (1, 4, 16)
# The modules to recompute, cheapest first. Each entry is added to the entries before it.
_RECOMPUTED_IN_TURN = (
    options.CORE_ATTN,
    options.LAYERNORM | options.MOE_ACT,
    options.MLA_UP_PROJ,
    options.MLP | options.SHARED_EXPERTS,
    options.MOE,
)


def tensor_sizes(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    return divisors(job.hardware.world_size)


def _left_by_tp(job: Job, chosen: "Knobs") -> int:
    """The number of GPUs left for the other kinds of parallelism. It is 1 if the TP size is invalid."""
    gpus = job.hardware.world_size
    return gpus // chosen.tp if gpus % chosen.tp == 0 and job.model.num_heads % chosen.tp == 0 else 1


def context_sizes(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    sizes = divisors(_left_by_tp(job, chosen)) if profile.context_parallel else [1]
    return [cp for cp in sizes if cp == 1 or job.model.seq_length // cp >= _FEWEST_TOKENS_UNDER_CP]


def pipeline_sizes(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    gpus, left_over = divmod(_left_by_tp(job, chosen), chosen.cp)
    return [1] if left_over else divisors(gpus)


def expert_tensor_sizes(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    can_fold = profile.folds_experts and job.model.num_experts and chosen.dp
    return [chosen.tp, 1] if can_fold else [chosen.tp]


def expert_sizes(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    can_share = profile.expert_parallel and job.model.num_experts and chosen.dp
    groups = max(chosen.tp * chosen.dp * chosen.cp // chosen.expert_tp, 1)
    return divisors(math.gcd(job.model.num_experts, groups)) if can_share else [1]


def interleavings(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    """The VP sizes that shorten the longest chunk. Any other size sends more messages for the same bubble."""
    if chosen.schedule in (options.ZBV, options.DUALPIPEV):
        return [2]
    sizes = _shortening(job.model.total_layers, chosen.pp)
    return sizes[1:] or sizes if chosen.schedule else sizes


@lru_cache(maxsize=1024)
def _shortening(layers: int, pp: int) -> list[int]:
    fewest_for_length: dict[int, int] = {}
    for vp in range(1, (max(layers // pp, 1) if pp > 1 else 1) + 1):
        fewest_for_length.setdefault(math.ceil(layers / (pp * vp)), vp)
    return list(fewest_for_length.values())


def schedules(job: Job, profile: Profile, chosen: "Knobs") -> Sequence[int]:
    has_two_chunks = 1 < chosen.pp <= job.model.total_layers // 2
    return range(len(options.SCHEDULES) if profile.splits_backward and has_two_chunks else 1)


def micro_batch_sizes(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    most, left_over = divmod(job.global_batch_size, (chosen.dp or 1) * (chosen.pp if chosen.vp > 1 else 1))
    return [1] if left_over else divisors(most)


def zero_stages(job: Job, profile: Profile, chosen: "Knobs") -> Sequence[int]:
    if chosen.offload:  # offloading needs these stages even with a single replica
        return [3] if chosen.offload == OFFLOAD_ALL else [2, 3]
    stages = [stage for stage in profile.zero_stages if chosen.pp == 1 or stage in profile.pipeline_zero_stages]
    return (stages if chosen.has_replicas else stages[:1]) or profile.zero_stages[:1]


def zero_groups(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    """Group sizes of whole scale-up domains. Groups only help with ZeRO 3, which gathers weights every micro-batch."""
    if not profile.zero_groups or chosen.zero_stage < 3:
        return [0]
    replicas, sizes = chosen.dp * chosen.cp, (n * job.hardware.domain // chosen.tp for n in _DOMAINS_IN_A_GROUP)
    dividing = [size for size in sizes if 1 < size < replicas and replicas % size == 0]
    return [0, *(size for size in dividing if chosen.expert_replicas % (replicas // size) == 0)]


def offloads(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    has_host = job.finetuning and job.hardware.device.kind == "cuda" and chosen.tp * chosen.pp == 1
    return [NO_OFFLOAD, OFFLOAD_OPTIMIZER, OFFLOAD_ALL] if has_host else [NO_OFFLOAD]


def rollout_chunks(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    if not job.finetuning or job.finetuning.objective != "ppo":
        return [0]
    return divisors(max(job.finetuning.num_rollouts // (chosen.dp or 1), 1))


def dispatchers(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    """DeepEP assumes that NVLink ends at the node, so a rack-scale domain gets only HybridEP."""
    if chosen.ep == 1 or not profile.flex_dispatchers or not job.hardware.device.has_fast_links:
        return [options.ALLTOALL]
    is_rack = job.hardware.domain > job.hardware.gpus_per_node
    return [options.ALLTOALL, *[options.DEEPEP] * (not is_rack), options.HYBRIDEP]


def recomputed_modules(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    """Increasingly large sets of modules to recompute, limited to the modules that this model has."""
    useful, sets = job.model.recomputable & (~options.CORE_ATTN if job.flash_attention else -1), [0]
    if job.numerics.fp8_recipe == "delayed":  # recomputing these would corrupt the history of fp8 scales
        useful &= ~(options.LAYERNORM | options.MOE_ACT)
    for modules in _RECOMPUTED_IN_TURN if profile.recomputes_modules else ():
        within_moe = options.MOE_ACT | options.SHARED_EXPERTS if modules & useful & options.MOE else 0
        sets.append((sets[-1] | modules & useful) & ~within_moe)
    return list(dict.fromkeys(sets))


def cuda_graphs(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    is_possible = profile.usual_graphs != "none" and job.hardware.device.kind == "cuda"
    return [options.NO_GRAPHS, *[options.CUDA_GRAPHS.index(profile.usual_graphs)] * is_possible]


def tp_overlaps(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    is_within_reach = 1 < chosen.tp <= job.hardware.gpus_per_node and job.hardware.device.has_fast_links
    return [0, 1] if profile.tp_overlap_when_on and is_within_reach else [0]


def dp_overlaps(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    return [0, 1] if profile.dp_overlap_when_on and chosen.has_replicas else [0]


def ep_overlaps(job: Job, profile: Profile, chosen: "Knobs") -> list[int]:
    return [0, 1] if profile.ep_overlap_when_on and chosen.ep > 1 and job.hardware.device.kind == "cuda" else [0]
