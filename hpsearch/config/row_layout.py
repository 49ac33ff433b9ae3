"""Reads the layout of a row of a layouts file. Empty cells take the trainer's usual values where those are valid."""

from collections.abc import Iterator

from hpsearch.config.spreadsheet import Row
from hpsearch.core import options
from hpsearch.core.auto import recomputed_modules
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.profile import Profile
from hpsearch.core.units import divisors
from hpsearch.cost.model import CostModel
from hpsearch.cost.stages import cut_stages, split_layers
from hpsearch.plan.rules import grid_refusal, refusal, splits_sequences

_SETTINGS = ("schedule", "dispatcher", "cuda_graphs", "ep_overlap", "tp_overlap", "dp_overlap")
# Megatron's names for the parts of a layer that a graph captures.
_SCOPES = {"moe_router": "router", "moe_preprocess": "router", "full_iteration": "full", "true": "layers"}
_SCOPES |= dict.fromkeys(("attn", "mamba", "mlp", "moe"), "layers")


def layout_of(row: Row, job: Job, profile: Profile) -> Layout:
    layout = _with_expert_tp(_stated(row, job, profile), row, job, profile)
    for name in (name for name in _SETTINGS if name in profile.usual and not row.text(name)):
        usual = layout.but(**{name: KNOBS[name].read(str(profile.usual[name]))})
        layout = layout if refusal(job, profile, usual) else usual
    if profile.usual.get("act_ckpt") != "as_needed" or row.text("act_ckpt") or refusal(job, profile, layout):
        return layout
    cost, capacity = CostModel(job, profile), job.hardware.device.memory_bytes
    valid = [one for one in _with_more_recompute(layout, row, job, profile) if not refusal(job, profile, one)]
    return next((one for one in valid if cost.fits(one, capacity)), valid[-1])


def _stated(row: Row, job: Job, profile: Profile) -> Layout:
    tp, pp, cp, vp, ep = (row.whole(column, most=MOST_GPUS) or 1 for column in ("tp", "pp", "cp", "vp", "ep"))
    stage_layers = cut_stages(job.model, profile, pp, vp)
    if job.model.balances_stages and job.model.total_layers % (pp * vp) == 0 and not profile.cuts_stages_by_cost:
        stage_layers = split_layers(job.model.total_layers, pp * vp)  # trainers split evenly by default
    recompute = (row.text("act_ckpt") or "none").lower()
    named = {"none": 0, "false": 0, "selective": 0, "full": max(stage_layers, default=0)}
    try:
        checkpointed = named[recompute] if recompute in named else row.whole("act_ckpt", least=0) or 0
    except InputError:
        raise InputError(f"act_ckpt={recompute} is not allowed: it must be none, selective, full or a number") from None
    modules = 0 if checkpointed else _setting(row, "recompute", "recompute_modules")
    splits, zero = row.flag("sequence_parallel"), row.whole("zero_stage", least=0, most=3)
    if zero is None:
        zero = int(profile.usual.get("zero_stage", 0))
        zero = zero if pp == 1 or zero in profile.pipeline_zero_stages else max(profile.pipeline_zero_stages)
    return Layout(
        tp=tp,
        pp=pp,
        dp=row.whole("dp") or job.hardware.world_size // (tp * pp * cp),
        vp=vp,
        cp=cp,
        ep=ep,
        mbs=row.whole("mbs") or int(profile.usual.get("mbs", 0)) or row.required("mbs"),
        act_ckpt_layers=checkpointed,
        zero_stage=zero,
        zero_group=row.whole("zero_group", least=0, most=MOST_GPUS) or 0,
        sequence_parallel=tp > 1 and (splits_sequences(job.model, tp * cp) if splits is None else splits),
        recompute=modules or options.CORE_ATTN * (recompute == "selective"),
        stage_layers=stage_layers,
    ).but(**{name: _setting(row, name, name) for name in _SETTINGS})


def _setting(row: Row, knob: str, column: str) -> int:
    if not (text := row.text(column)):
        return 0
    words = [_SCOPES.get(word, word) for word in text.lower().split("+")] if knob == "cuda_graphs" else [text]
    try:
        return max(map(KNOBS[knob].read, words))
    except ValueError as error:
        raise InputError(f"{column}={text} is not allowed: {error}") from None


def _with_expert_tp(layout: Layout, row: Row, job: Job, profile: Profile) -> Layout:
    """Sets ETP. With DeepEP and HybridEP, it defaults to 1."""
    if not job.model.num_experts:
        return layout
    stated = row.whole("etp", most=MOST_GPUS)
    usual = 1 if layout.dispatcher else int(profile.usual.get("etp", layout.tp))
    sizes = [stated] if stated else [usual, *reversed(divisors(layout.tp))]
    layouts = [layout.but(etp=size * (size != layout.tp)) for size in sizes]
    return next((one for one in layouts if not grid_refusal(job, profile, one)), layouts[0])


def _with_more_recompute(layout: Layout, row: Row, job: Job, profile: Profile) -> Iterator[Layout]:
    """Yields the layout with more and more recomputation, for trainers whose recipes recompute only as needed."""
    yield layout
    if not layout.recompute:
        yield from (layout.but(recompute=some) for some in recomputed_modules(job, profile, layout))
        plain = layout.but(**{name: 0 for name in ("cuda_graphs", "ep_overlap") if not row.text(name)})
        yield plain.but(act_ckpt_layers=max(layout.stage_layers))
