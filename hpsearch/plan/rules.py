"""The rules that a layout must obey. Each returns why it refuses a layout, or None."""

from hpsearch.core import options
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.profile import Profile
from hpsearch.cost.stages import CHUNKS_WITHOUT_LAYERS
from hpsearch.plan.finetuning_rules import workload_refusal


def refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    return grid_refusal(job, profile, layout) or refusal_on_grid(job, profile, layout)


def refusal_on_grid(job: Job, profile: Profile, layout: Layout) -> str | None:
    """Applies the remaining rules to a layout whose grid has already been accepted."""
    return (
        _chunk_refusal(job, layout)
        or batch_refusal(job, layout)
        or _zero_refusal(profile, layout)
        or _schedule_refusal(job, profile, layout)
        or _dispatcher_refusal(job, profile, layout)
        or tuning_refusal(job, profile, layout)
        or checkpoint_refusal(layout)
        or workload_refusal(job, layout)
    )


def grid_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    """Why the GPUs cannot be arranged in this grid, whatever the other knobs are."""
    model, gpus, tp, cp = job.model, job.hardware.world_size, layout.tp, layout.cp
    replica = tp * layout.pp * cp
    if gpus % replica:
        product = "TP x PP x CP" if cp > 1 else "TP x PP"
        return f"{product} = {replica} does not divide the {gpus} GPUs, so DP would be fractional"
    if layout.world_size != gpus:
        return f"TP x PP x CP x DP = {layout.world_size}, but there are {gpus} GPUs"
    reason = model.tp_refusal(tp, profile, layout.etp) or _expert_refusal(job, profile, layout)
    if reason := reason or _context_refusal(job, profile, layout):
        return reason
    if layout.sequence_parallel and not splits_sequences(model, tp * cp):
        lengths = " and ".join(map(str, model.lengths))
        return f"sequence parallelism needs TP x CP = {tp * cp} to divide the sequence length {lengths}"
    if layout.pp > model.total_layers + CHUNKS_WITHOUT_LAYERS:
        return f"PP {layout.pp} leaves a stage empty, since the model has only {model.total_layers} layers"
    return None


def splits_sequences(model: Model, ranks: int) -> bool:
    return all(length % ranks == 0 for length in model.lengths)


def batch_multiple(layout: Layout) -> int:
    """What the global batch must be a multiple of. Interleaving feeds micro-batches in groups of PP."""
    return layout.dp * layout.mbs * (layout.pp if layout.vp > 1 else 1)


def batch_refusal(job: Job, layout: Layout) -> str | None:
    batch = job.global_batch_size
    if batch % (layout.dp * layout.mbs):
        return f"DP {layout.dp} x MBS {layout.mbs} does not divide the global batch of {batch}"
    if batch % batch_multiple(layout):
        return f"interleaving needs PP {layout.pp} to divide the {layout.micro_batches(batch)} micro-batches"
    return None


def checkpoint_refusal(layout: Layout) -> str | None:
    if layout.act_ckpt_layers and layout.act_ckpt_layers > max(layout.stage_layers):
        piece, most = "chunk" if layout.vp > 1 else "stage", max(layout.stage_layers)
        return f"{layout.act_ckpt_layers} checkpointed layers are too many, since no {piece} has more than {most}"
    return None


def _expert_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    model, ep = job.model, layout.ep
    if layout.etp and not (model.num_experts and profile.folds_experts):
        return f"{profile.name} needs ETP to equal TP" if model.num_experts else "ETP needs experts"
    if layout.etp and layout.tp > 1 and not layout.sequence_parallel:
        return "an ETP other than TP needs sequence parallelism"
    if layout.etp and layout.world_size % (grid := layout.etp * ep * layout.pp):
        return f"ETP x EP x PP = {grid} does not divide the {layout.world_size} GPUs"
    if ep == 1:
        return None
    if model.num_experts and not profile.expert_parallel:
        return f"{profile.name} has no expert parallelism"
    if reason := model.ep_refusal(ep):
        return reason
    if layout.world_size % (grid := layout.expert_tp * ep * layout.pp):
        return f"TP splits each expert too, and TP x EP x PP = {grid} does not divide the {layout.world_size} GPUs"
    return None


def _context_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    model, cp = job.model, layout.cp
    if cp == 1:
        return None
    if not profile.context_parallel:
        return f"{profile.name} has no context parallelism; plan CP for a trainer that has it, such as megatron"
    return model.cp_refusal(cp, layout.tp, job.flash_attention)


def _chunk_refusal(job: Job, layout: Layout) -> str | None:
    chunks, layers = layout.pp * layout.vp, job.model.total_layers
    if layout.vp > 1 and layout.pp == 1:
        return f"interleaving (VP {layout.vp}) needs a pipeline, and PP is 1"
    if chunks > layers + CHUNKS_WITHOUT_LAYERS:
        return f"PP x VP = {chunks} leaves a chunk empty, since the model has only {layers} layers"
    if len(layout.stage_layers) != chunks or sum(layout.stage_layers) != layers:
        return f"the stages do not hold exactly the {layers} layers in {chunks} chunks"
    return None


def _zero_refusal(profile: Profile, layout: Layout) -> str | None:
    if layout.zero_stage not in profile.zero_stages:
        return f"{profile.name} has no ZeRO stage {layout.zero_stage}"
    if layout.pp > 1 and layout.zero_stage not in profile.pipeline_zero_stages:
        return f"{profile.name} cannot combine ZeRO stage {layout.zero_stage} with a pipeline"
    if not (group := layout.zero_group):
        return None
    if not (profile.zero_groups and layout.zero_stage):
        return (
            "a ZeRO group needs a ZeRO stage above 0" if profile.zero_groups else f"{profile.name} has no ZeRO groups"
        )
    if layout.dp * layout.cp % group:
        return f"a ZeRO group of {group} does not divide DP x CP = {layout.dp * layout.cp}"
    if layout.expert_replicas % layout.zero_copies:
        return f"{layout.zero_copies} ZeRO groups do not divide the {layout.expert_replicas} replicas of each expert"
    return None


def _schedule_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    if not layout.schedule:
        return None
    name, count = options.SCHEDULES[layout.schedule], layout.micro_batches(job.global_batch_size)
    if not profile.splits_backward:
        return f"{profile.name} has no {name} schedule"
    if layout.vp == 1 or (layout.is_v_shaped and layout.vp != 2):
        return f"the {name} schedule needs a pipeline with a VP of 2{' or more' * (not layout.is_v_shaped)}"
    if layout.schedule == options.DUALPIPEV and count < 2 * layout.pp:
        return f"the {name} schedule needs 2 x PP = {2 * layout.pp} micro-batches, and there are {count}"
    return None


def _dispatcher_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    if not layout.dispatcher:
        return None
    name, ranks = options.DISPATCHERS[layout.dispatcher], layout.ep * layout.expert_tp
    if not profile.flex_dispatchers:
        return f"{profile.name} has no {name} dispatcher"
    if ranks == 1 or not job.model.num_experts:
        return f"the {name} dispatcher needs experts on several ranks"
    if ranks > (domain := job.hardware.domain) and ranks % domain:
        return (
            f"the {name} dispatcher needs ETP x EP = {ranks} to be a multiple of the {domain} GPUs in an NVLink domain"
        )
    return None


def tuning_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    """Applies the rules for the knobs that are set last: recomputed modules, CUDA graphs and overlaps."""
    return (
        (_recompute_refusal(job, profile, layout) if layout.recompute else None)
        or (_graph_refusal(job, profile, layout) if layout.cuda_graphs else None)
        or _overlap_refusal(job, profile, layout)
    )


def _recompute_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    if layout.act_ckpt_layers:
        return "a layout can recompute either whole layers or modules, but not both"
    if layout.recompute != options.CORE_ATTN and not profile.recomputes_modules:
        return f"{profile.name} cannot recompute individual modules"
    if missing := layout.recompute & ~(job.model.recomputable | options.LAYERNORM | options.MLP):
        return f"this model has no {KNOBS['recompute'].spelled(missing)} to recompute"
    if job.numerics.fp8_recipe == "delayed" and layout.recompute & (options.LAYERNORM | options.MOE_ACT):
        return "fp8 with delayed scaling cannot recompute layernorm or moe_act"
    return None


def _graph_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    if profile.usual_graphs == "none":
        return f"{profile.name} has no CUDA graphs"
    if layout.cuda_graphs < options.FULL_GRAPH:
        return "CUDA graphs of layers cannot be combined with checkpointed layers" if layout.act_ckpt_layers else None
    if layout.ep > 1 and layout.dispatcher != options.HYBRIDEP and not job.numerics.expert_capacity:
        return (
            "a CUDA graph of the whole step needs HybridEP under EP, since the other dispatchers make the CPU wait "
            "for the token counts"
        )
    return None


def _overlap_refusal(job: Job, profile: Profile, layout: Layout) -> str | None:
    if layout.tp_overlap and not (profile.tp_overlap_when_on and layout.sequence_parallel):
        return (
            "TP overlap needs sequence parallelism"
            if profile.tp_overlap_when_on
            else f"{profile.name} has no TP overlap"
        )
    if layout.dp_overlap and not profile.dp_overlap_when_on:
        return f"{profile.name} has no setting for DP overlap"
    if not layout.ep_overlap:
        return None
    if not profile.ep_overlap_when_on:
        return f"{profile.name} has no EP overlap"
    if layout.ep == 1 or (layout.pp > 1 and layout.vp == 1) or layout.micro_batches(job.global_batch_size) == 1:
        return "EP overlap needs EP, several micro-batches, and a VP above 1 in any pipeline"
    if layout.act_ckpt_layers or layout.recompute & options.MOE:
        return "EP overlap cannot be combined with checkpointed layers, or with recomputing the module moe"
    return None
