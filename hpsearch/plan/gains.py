"""Estimates what a job would gain from a change that only the user can make."""

from dataclasses import replace

from hpsearch.core.knobs import SEARCHED
from hpsearch.core.layout import Layout
from hpsearch.plan.training import TrainingPlan

_WORTH_ANOTHER_BATCH = 1.1
_WORTH_MENTIONING = 1.03


def faster_than(plan: TrainingPlan, seconds: float) -> tuple[Layout, float] | None:
    """The plan's best layout and its gain over `seconds`, if the gain is worth mentioning."""
    best = plan.best(within=seconds / _WORTH_MENTIONING)
    return (best, seconds / plan.estimate(best).step_time - 1) if best else None


def absent_library(plan: TrainingPlan) -> str | None:
    """Says what each missing library would gain.

    The winner's TP, PP, CP, VP and MBS are kept, which is fast but understates the gain.
    """
    if not plan.job.model.num_experts or not (best := plan.best()):
        return None
    space, gains = plan.space, {}
    kept = {name: (getattr(best, name),) for name in ("tp", "pp", "cp", "vp", "mbs")}
    for knob in (knob for knob in SEARCHED if not space[knob.name] and knob.name not in space.absent):
        for name in (name for name in knob.libraries.values() if name not in space.libraries):
            near = replace(space.listing(**kept), libraries=frozenset([name]))
            if better := faster_than(plan.varied(space=near), plan.estimate(best).step_time):
                gains[name] = better[1]
    if not gains:
        return None
    each = " and ".join(f"{gain:.0%} faster with the library {name}" for name, gain in gains.items())
    keys = " or ".join(f"libraries={name}" for name in gains)
    return (
        f"Training is predicted to be at least {each}. "
        f"If such a library is installed where you train but was not found here, add {keys}."
    )


def awkward_batch(plan: TrainingPlan) -> str | None:
    """Suggests a global batch that the GPU count divides, since any other can rule out every good layout."""
    batch, gpus = plan.job.global_batch_size, plan.job.hardware.world_size
    nearest = round(batch / gpus) * gpus
    if batch < 2 * gpus or nearest == batch or not (own := plan.best()):
        return None
    ours = batch / plan.estimate(own).step_time
    other = plan.varied(job=replace(plan.job, global_batch_size=nearest))
    if not (best := other.best(within=nearest / (_WORTH_ANOTHER_BATCH * ours))):
        return None
    theirs = nearest / other.estimate(best).step_time
    return (
        f"{gpus} GPUs do not divide the global batch of {batch}, which rules out the best layouts. "
        f"With global_batch_size={nearest}, training is predicted to be {theirs / ours - 1:.0%} faster."
    )


ADVISERS = (awkward_batch, absent_library)
