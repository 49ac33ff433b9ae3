"""Some models run unsplit on the built-in engine. Their other layouts are predicted, or timed on another trainer."""

from dataclasses import replace

from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.core.space import Space


def runs_whole(job: Job) -> bool:
    return job.model.shape.generates_whole if job.generation else job.model.shape.trains_whole


def splits_model(layout: Layout) -> bool:
    return any(knob.splits_model and knob.is_used_by(layout) for knob in KNOBS.values())


def refusal(job: Job, layout: Layout) -> str | None:
    return (
        f"the built-in engine supports only data parallelism for {job.model.family}" if splits_model(layout) else None
    )


def is_limited(space: Space) -> bool:
    return refusal in space.rules


def unlimited(space: Space) -> Space:
    return replace(space, rules=tuple(rule for rule in space.rules if rule is not refusal))


def as_if_it_could_split(profile: Profile) -> Profile:
    """Any trainer that can split these models also has fast kernels for their attention and their scans."""
    name = f"{profile.name} as if it could split this model"
    return replace(profile, name=name, fused=profile.fused | {"scan"}, flexible_attention=True)
