"""Reads the settings that a search never chooses: numerics, routing and the trainer's libraries."""

from dataclasses import fields, replace

from hpsearch.config.settings import TrainSettings
from hpsearch.config.validation import unknown_choice
from hpsearch.core.errors import InputError
from hpsearch.core.identity import identity_of
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.numerics import Numerics, Routing
from hpsearch.core.profile import Profile
from hpsearch.core.units import unquantized
from hpsearch.trainers.base import OwnSettings

_TRAIN = "search_config.train_settings."
LIBRARIES = tuple(name for knob in KNOBS.values() for name in knob.libraries.values())


def with_numerics(job: Job, train: TrainSettings, own: OwnSettings, profile: Profile) -> Job:
    """Sets the job's numerics and routing. A key overrides what the user's own command says."""
    keys = {one.name: value for one in fields(Numerics) if (value := getattr(train, one.name)) is not None}
    for key, value in keys.items():
        if value and (lack := _why_unsupported(key, job, profile)):
            raise InputError(f"{_TRAIN}{key}={str(value).lower()} is not allowed: {lack}.")
    theirs = {key: value for key, value in identity_of(own.numerics).items() if not _why_unsupported(key, job, profile)}
    balance = train.routing or own.balance or "natural"
    if train.routing_imbalance and balance != "natural":
        raise InputError(
            f"{_TRAIN}routing_imbalance is not allowed with routing={balance}, which has none. Set routing=natural."
        )
    return replace(job, numerics=Numerics(**theirs | keys), routing=Routing(balance, train.routing_imbalance))


def libraries_of(train: TrainSettings, own: OwnSettings) -> frozenset[str]:
    named = {name.strip().lower().replace("_", "") for text in train.libraries for name in str(text).split(",")}
    for name in sorted(named - set(LIBRARIES)):
        raise unknown_choice(f"{_TRAIN}libraries", name, LIBRARIES)
    return own.libraries | named


def _why_unsupported(key: str, job: Job, profile: Profile) -> str | None:
    if key not in profile.numerics:
        return f"{profile.name} has no such setting. Choose a trainer that supports it, such as engine=megatron"
    if key == "fp8_recipe" and job.precision != "fp8":
        return f"the precision is {job.precision}, and only precision=fp8 has recipes"
    if key == "expert_capacity":
        return None if job.model.num_experts else "this model has no experts"
    return None if unquantized(job.precision) == "bf16" else f"it needs bf16, fp8 or fp4 training, not {job.precision}"
