"""Limits that several trainers share. Each `lacks` function returns a phrase that completes "it ...", or None."""

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model


def lacks_even_stages(layout: Layout) -> str | None:
    if len(set(layout.stage_layers)) > 1:
        return f"cannot split {sum(layout.stage_layers)} layers unevenly, over {len(layout.stage_layers)} stages"
    return None


def checkpoint_interval(layout: Layout) -> int | None:
    """For trainers that recompute every n-th layer, returns the n that gives each chunk the layout's count, if any."""
    count, longest = layout.act_ckpt_layers, max(layout.stage_layers)
    if count >= longest:
        return 1
    return longest // count if count and longest % count == 0 and not lacks_even_stages(layout) else None


def lacks_checkpoint_interval(layout: Layout) -> str | None:
    if layout.act_ckpt_layers and not checkpoint_interval(layout):
        return f"recomputes every n-th layer, and no n gives {layout.act_ckpt_layers} on each stage"
    return None


def without_prediction(model: Model, builder: str) -> list[str]:
    """Returns a warning if the model has multi-token prediction, which `builder` leaves out."""
    return [f"{builder} builds this model without its multi-token prediction, as the ranking assumes."] * bool(
        model.prediction
    )


def with_forced_balance(job: Job) -> list[str]:
    """Returns a warning if the launch file forces the experts' load to be balanced."""
    said = "routing=forced makes the launch file ignore the routers. That is for benchmarks, not for training."
    return [said] * job.forces_balance


def lacks_axes(layout: Layout, *axes: str) -> str | None:
    return next((f"has no {axis.upper()}" for axis in axes if getattr(layout, axis) > 1), None)
