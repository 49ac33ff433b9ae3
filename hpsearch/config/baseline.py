"""Reads the baseline layout of the user's job, and the runs in their logs that a search learns from."""

from collections.abc import Iterator

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, TUNING, in_words
from hpsearch.core.layout import Layout
from hpsearch.core.observed import Observed
from hpsearch.core.profile import Profile
from hpsearch.core.units import counted, readable
from hpsearch.plan.rules import refusal
from hpsearch.trainers.own_job import OwnJob


def baseline_of(own: OwnJob, job: Job, profile: Profile, notes: list[str]) -> Layout | None:
    try:
        layout = _as_modelled(job, profile, own.layout(job))
    except InputError as error:
        notes.append(
            f"Warning: there is no baseline, since the layout of {own.path} is not valid for this job: {error}."
        )
        return None
    notes.append(f"Your job in {own.path} has {in_words(layout, KNOBS.values())}.")
    return layout


def runs_in_logs(
    own: OwnJob, job: Job, profile: Profile, baseline: Layout | None, notes: list[str]
) -> Iterator[Observed]:
    """Yields a run for each log. It is assumed to be on the job's card, but has its own model, batch and GPU count."""
    for log in own.logs:
        try:
            ran, layout = own.run_in(log, job)
            layout = _as_modelled(ran, profile, layout)
        except InputError as error:
            raise InputError(f"from_log={log.path} cannot be used: {str(error).rstrip('.')}.") from None
        seen = [
            *[f"{log.seconds or 0:.4g} s a step over {counted(log.steps, 'reading')}"] * bool(log.seconds),
            *[f"a peak of {readable(log.allocated_bytes or 0)} in tensors"] * bool(log.allocated_bytes),
            *[f"a peak of {readable(log.reserved_bytes or 0)} reserved"] * bool(log.reserved_bytes),
            *["that it ran out of memory"] * log.ran_out_of_memory,
        ]
        which = "" if ran == job else f"another job on {counted(ran.hardware.world_size, 'GPU')}, in "
        notes.append(f"{log.path} shows {' and '.join(seen) or 'no timed step'}, for {which}{layout.name}.")
        if ran == job and layout != baseline:
            notes.append(f"Warning: the log's layout differs from that of {own.path}. Check which one you run.")
        shows_peak = own.is_described and own.has_even_samples and not log.ran_out_of_memory
        yield Observed(
            job=ran,
            layout=layout,
            seconds=log.seconds,
            allocated_bytes=log.allocated_bytes if shows_peak else None,
            reserved_bytes=log.reserved_bytes if shows_peak else None,
            ran_out_of_memory=log.ran_out_of_memory or (False if log.seconds and shows_peak else None),
        )


def _as_modelled(job: Job, profile: Profile, layout: Layout) -> Layout:
    """Drops each optimisation that the cost model cannot combine with this layout."""
    if job.precision not in job.hardware.device.peak_tflops:
        raise InputError(f"{job.hardware.device.name} does not support {job.precision}. Set hardware to your card")
    plain = layout.but(**{knob.name: knob.off for knob in TUNING})
    if reason := refusal(job, profile, plain) if plain.dp else "it needs more GPUs":
        raise InputError(reason)
    for knob in TUNING:
        tuned_too = plain.but(**{knob.name: knob.value_in(layout)})
        plain = plain if refusal(job, profile, tuned_too) else tuned_too
    return plain
