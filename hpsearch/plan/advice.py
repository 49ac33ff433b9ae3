"""Explains why a plan has no layout that fits, and suggests the smallest change that would help."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.result import Candidate
from hpsearch.core.units import readable
from hpsearch.models.mapping.blocks import Unmapped
from hpsearch.models.transformer import shape_of
from hpsearch.plan.rules import batch_multiple, refusal
from hpsearch.plan.training import TrainingPlan

_MOST_DOUBLINGS = 8
_MOST_USUAL_GPUS = 8192  # clusters up to this size are tried, however small the user's is
_GPUS_IN_A_NODE = 8
_SHORT_SEQUENCE = 128
_ZERO_STAGES = (0, 1, 2, 3)


def why_nothing_fits(plan: TrainingPlan) -> str:
    cause, leanest = cause_of_no_fit(plan), _leanest(plan)
    if leanest is None:
        return " ".join(filter(None, [cause, _valid_batch(plan) or _fix(plan)]))
    left = plan.capacity - plan.estimate(leanest.layout).memory.total
    fix = f"That leaves {readable(left)} free. Lower memory_headroom to accept it." if left >= 0 else _fix(plan)
    ruled_out, not_planned = _ruled_out(plan, anywhere=not fix), _not_planned(plan, is_stuck=not fix)
    first = "a trainer that can run it" if ruled_out else None if not_planned else "a smaller model"
    return " ".join(filter(None, [cause, ruled_out, not_planned, fix or _last_resorts(plan, first)]))


def cause_of_no_fit(plan: TrainingPlan) -> str:
    if leanest := _leanest(plan):
        return f"No layout fits in memory. The closest to fitting is {leanest.layout.name}: {leanest.reason}."
    reasons = Counter(row.reason for row in plan.candidates)
    # A reason that comes only from the trainer is the most useful, so it is listed first.
    last = {row.reason for row in plan.candidates if not refusal(plan.job, plan.profile, row.layout)}
    first = sorted(reasons, key=lambda reason: (reason not in last, -reasons[reason]))[:3]
    return f"No layout is valid: {'; '.join(first)}."


def _leanest(plan: TrainingPlan) -> Candidate | None:
    valid = [row for row in plan.candidates if row.estimate]
    return min(valid, key=lambda row: plan.estimate(row.layout).memory.total, default=None)


def _fix(plan: TrainingPlan) -> str | None:
    return _wider_space(plan) or _other_batch(plan) or _other_cluster(plan)


def _last_resorts(plan: TrainingPlan, first: str | None) -> str:
    choices = ", ".join(filter(None, [first, "a shorter seq_length" * _fits_when_short(plan)]))
    return f"Choose {f'{choices} or ' * bool(choices)}hardware with more memory."


def _fits_when_short(plan: TrainingPlan) -> bool:
    """Whether a short sequence fits on any cluster size. It cannot if the weights on one GPU are too large."""
    if plan.job.model.seq_length <= _SHORT_SEQUENCE:
        return False
    shape = shape_of(plan.job.model).with_length(_SHORT_SEQUENCE)
    short = replace(plan.job, model=replace(shape, image_tokens=min(shape.image_tokens, _SHORT_SEQUENCE)).build())
    return any(_one_that_fits(plan.varied(job)) for job in (short, *(job for _, job in _clusters(short))))


def _valid_batch(plan: TrainingPlan) -> str | None:
    batch, working = plan.job.global_batch_size, set()
    for layout in plan.every_layout():
        multiple = batch_multiple(layout)
        if multiple and not refusal(replace(plan.job, global_batch_size=multiple), plan.profile, layout):
            working |= {batch // multiple * multiple, (batch // multiple + 1) * multiple}
    if not working or batch in working:
        return None
    below, above = max(size for size in working if size < batch), min(size for size in working if size > batch)
    sizes = [size for size in (below, above) if size and _fits_with_batch(plan, size)]
    nearest = " or ".join(map(str, sizes))
    return (
        f"The global batch is never rounded: the nearest global_batch_size that works is {nearest}." if sizes else None
    )


def _wider_space(plan: TrainingPlan) -> str | None:
    everything = plan.space.on_auto()
    if plan.space == everything or not (best := plan.varied(space=everything).best()):
        return None
    listed = ((KNOBS[name], values) for name, values in plan.space.listed.items())
    keys = ", ".join(knob.short for knob, values in listed if knob.stated_in(best) not in values)
    return f"Set {keys or 'the sizes that you listed'} back to auto: {best.name} is predicted to fit."


def _other_batch(plan: TrainingPlan) -> str | None:
    """Suggests another global batch, if this one allows too few replicas or too few arrangements of the GPUs."""
    if not (batch := _batch_that_fits(plan)):
        return None
    return (
        f"The global batch size rules out every layout that would fit. With global_batch_size={batch}, one is "
        "predicted to fit."
    )


def _ruled_out(plan: TrainingPlan, anywhere: bool) -> str | None:
    """Names a layout that would fit but for the trainer's limits, on this cluster or, if `anywhere`, on another."""
    able = replace(plan.profile, context_parallel=True, expert_parallel=True, zero_stages=_ZERO_STAGES)
    unruled = TrainingPlan(plan.job, able, replace(plan.space, rules=(), absent=frozenset()), type(plan.cost))
    for key, job in [("", plan.job), *(_clusters(plan.job) if anywhere else ())]:
        if layout := _one_that_fits(unruled.varied(job)):
            reason = refusal(job, plan.profile, layout) or plan.space.refusal(job, layout)
            return reason and f"{f'With {key}, ' * bool(key)}{layout.name} would fit, but {reason}."
    return None


def _not_planned(plan: TrainingPlan, is_stuck: bool) -> str | None:
    """Names the parallelism that is not searched for this model or workload. Its memory savings are unknown."""
    model = plan.job.model
    rests = [block for block in model.layer_blocks if isinstance(block, Unmapped)]
    splits = [rest.tp_refusal(2, plan.profile) for rest in rests]
    if is_stuck:  # CP is the last resort, for activations that no number of nodes can hold
        splits += [rest.cp_refusal(2, 1, flash_attention=True) for rest in rests]
    reasons = [next(filter(None, splits), None), model.inspected.pp_refusal if model.inspected else None]
    if is_stuck and (finetuning := plan.job.finetuning) and not finetuning.is_pretraining:
        reasons.append("PP, CP and EP are searched only for plain pretraining")
    stated = "; ".join(filter(None, reasons))
    return f"Your trainer may have a layout that fits, outside what hpsearch searches: {stated}." if stated else None


def _other_cluster(plan: TrainingPlan) -> str | None:
    """Suggests a cluster size on which a layout fits, changing as few other settings as possible."""
    for space in (plan.space, *[plan.space.on_auto()] * (plan.space != plan.space.on_auto())):
        on_auto = "" if space is plan.space else " and the sizes that you listed back on auto"
        with_batch = None
        for key, job in _clusters(plan.job):
            other = plan.varied(job, space)
            if _one_that_fits(other):
                return f"With {key}{on_auto}, a layout is predicted to fit."
            if with_batch:  # the next size did not help either, so changing the batch is the better advice
                break
            if batch := _batch_that_fits(other):
                with_batch = f"With {key} and global_batch_size={batch}{on_auto}, a layout is predicted to fit."
        if with_batch:
            return with_batch
    return None


def _clusters(job: Job) -> Iterator[tuple[str, Job]]:
    """Yields other cluster sizes, each with the key that selects it.

    Powers of two divide best, so even the next smaller one may fit a layout when this cluster does not.
    """
    hardware = job.hardware
    if hardware.device.kind != "cuda":
        return
    most = min(max(hardware.world_size * 2**_MOST_DOUBLINGS, _MOST_USUAL_GPUS), MOST_GPUS)
    gpus = 2 * hardware.gpus_per_node
    while hardware.num_nodes == 1 and gpus <= min(_GPUS_IN_A_NODE, most):
        yield f"gpus_per_node={gpus}", replace(job, hardware=replace(hardware, gpus_per_node=gpus))
        gpus *= 2
    nodes = 2 ** (hardware.num_nodes.bit_length() - 1)
    while nodes * hardware.gpus_per_node <= most:
        if nodes != hardware.num_nodes:
            yield f"num_nodes={nodes}", job.on_nodes(nodes)
        nodes *= 2


def _batch_that_fits(plan: TrainingPlan) -> int | None:
    """The nearest global batch with which a layout fits. A multiple of the GPU count allows every arrangement."""
    job, gpus = plan.job, plan.job.hardware.world_size
    if job.global_batch_size % gpus == 0:
        return None
    if not (layout := _fits_with_batch(plan, gpus)):
        return None
    multiple = batch_multiple(layout)
    batch = max(round(job.global_batch_size / multiple), 1) * multiple
    return batch if _fits_with_batch(plan, batch) else None


def _fits_with_batch(plan: TrainingPlan, batch: int) -> Layout | None:
    return _one_that_fits(plan.varied(replace(plan.job, global_batch_size=batch)))


def _one_that_fits(plan: TrainingPlan) -> Layout | None:
    """Finds any layout that fits. Larger micro-batches and interleaving add memory, so are tried only if listed."""
    space = plan.space
    return plan.varied(space=space.listing(vp=space["vp"] or (1,), mbs=space["mbs"] or (1,))).best()
