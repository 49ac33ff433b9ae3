"""Builds a job that is like the user's but small enough to take its steps in seconds, with the simplest layout."""

import math
from collections.abc import Iterator
from dataclasses import replace

from hpsearch.config.catalog import choose_precision
from hpsearch.core.errors import InputError
from hpsearch.core.finetuning import Finetuning
from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.space import Space
from hpsearch.models.llama import Llama
from hpsearch.models.transformer import shape_of
from hpsearch.plan.advice import cause_of_no_fit
from hpsearch.trainers.base import Trainer
from hpsearch.workloads.pretrain import Pretrain

_WIDTH, _HEADS, _LAYERS, _VOCABULARY, _LENGTH = 256, 8, 2, 1024, 128
_MICRO_BATCHES = 2
_SMALL_STEP = 2**35  # a step of this many parameters x tokens takes one CPU core a few seconds


def small_job(workload: Pretrain, trainer: Trainer, hardware: Hardware) -> tuple[Job, Layout] | str:
    """Returns the first small job that the trainer accepts and that fits, or else why the last one was rejected."""
    space, why_not = _space(workload.space, trainer), ""
    for job in _jobs(workload, trainer, hardware, min(space["mbs"] or (1,))):
        if refusal := _refusal(trainer, job):
            why_not = refusal
        elif fitting := (plan := replace(workload, job=job, space=space).plan).fitting:
            return job, min((row.layout for row in fitting), key=_complexity)
        else:
            why_not = cause_of_no_fit(plan)
    return why_not


def _jobs(workload: Pretrain, trainer: Trainer, hardware: Hardware, mbs: int) -> Iterator[Job]:
    real, device = workload.job, hardware.device
    precision = choose_precision(
        real.precision if real.precision in device.peak_tflops else None, device, workload.profile, "precision"
    )
    job = replace(real, hardware=hardware, precision=precision)
    job = replace(
        job, flash_attention=job.flash_attention and (job.has_flash_kernel or workload.profile.attention_on_any_card)
    )
    work = real.model.num_parameters * real.tokens_per_step
    if not trainer.runs_our_code and hardware.world_size == real.hardware.world_size and work <= _SMALL_STEP:
        yield job
    batch = _MICRO_BATCHES * hardware.world_size * mbs
    job = replace(job, global_batch_size=batch, finetuning=real.finetuning and _brief(real.finetuning, batch))
    model = shape_of(real.model).with_length(min(real.model.seq_length, _LENGTH)).build()
    if not trainer.runs_our_code:
        yield from (replace(job, model=shape) for shape in [*_stand_ins(trainer, model), model])
        return
    if model.inspected:  # a model that was inspected from its code cannot be reshaped
        model = Llama.usual_shapes()[0].with_length(model.seq_length).build()
        job = replace(job, finetuning=job.finetuning and replace(job.finetuning, lora_targets=()))
    model = shape_of(model).with_layers(min(model.num_layers, _LAYERS)).build()
    yield replace(job, model=_narrow(model).reshaped(vocab_size=_VOCABULARY))


def _stand_ins(trainer: Trainer, model: Model) -> list[Model]:
    """Returns small models for the user's trainer. They keep the depth and vocabulary, which its command may need."""
    own = trainer.small_models(model)
    return own if own is not None else [] if model.inspected else [_narrow(model)]


def _narrow(model: Model) -> Model:
    if model.hidden_size <= _WIDTH:
        return model
    is_grouped = model.num_kv_heads < model.num_heads
    inner = (
        max(8 * _WIDTH // max(model.num_experts, 8), 16) if model.num_experts else 2 * _WIDTH
    )  # more experts, narrower
    return model.reshaped(
        hidden_size=_WIDTH,
        **shape_of(model).widths_for(_WIDTH) | {"ffn_hidden_size": inner},
        num_heads=_HEADS,
        num_kv_heads=math.gcd(_HEADS, model.num_kv_heads) if is_grouped else _HEADS,
        head_size=None,
    )


def _brief(finetuning: Finetuning, batch: int) -> Finetuning:
    return replace(
        finetuning,
        max_new_tokens=min(finetuning.max_new_tokens, 4),
        num_generations=2,
        num_rollouts=batch,
        ppo_epochs=1,
        num_layers_unfrozen=finetuning.num_layers_unfrozen and 1,
        reward_layers=1,
        reward_hidden_size=64,
        samples=(),
    )


def _space(space: Space, trainer: Trainer) -> Space:
    """A user's command may run only the sizes that they listed. Any other trainer gets the simplest settings."""
    if trainer.is_users_command:
        return space.listing(mbs=(min(space["mbs"] or (1,)),), rollout_chunk=None)
    return replace(space.on_auto(), memory_headroom=Space.memory_headroom).listing(vp=(1,), cp=(1,), mbs=(1,))


def _refusal(trainer: Trainer, job: Job) -> str | None:
    if trainer.runs_our_code:
        return None
    if lack := trainer.job_refusal(job):
        return f"{trainer.name} {lack}."
    try:
        trainer.script(job, Layout(dp=job.hardware.world_size, stage_layers=(job.model.total_layers,)))
    except InputError as error:
        return str(error)
    return None


def _complexity(layout: Layout) -> tuple[object, ...]:
    """Sorts simpler layouts first. The layout itself breaks ties, in favour of having its other knobs off."""
    split = layout.tp * layout.pp * layout.cp * layout.ep
    return (
        layout.offload,
        split,
        layout.pp,
        layout.vp,
        layout.act_ckpt_layers,
        layout.zero_stage,
        -layout.rollout_chunk,
        layout,
    )
