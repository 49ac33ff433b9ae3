"""Chooses the strongest evidence that this machine can give about the target hardware."""

from dataclasses import replace
from itertools import takewhile

from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Hardware, Machine
from hpsearch.core.job import Job
from hpsearch.core.profile import Profile
from hpsearch.core.request import Mode
from hpsearch.core.space import Choices
from hpsearch.core.trial import Source
from hpsearch.core.units import counted, readable
from hpsearch.models.transformer import shape_of
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.builtin import abilities, whole

_NO_IMAGES = "trials use only text, and this job has images"
_LONG_SEQUENCE = 2**15
SAME_MEMORY = 1.03  # GPUs of one model report slightly different memory, depending on the driver and ECC


def choose_evidence(job: Job, profile: Profile, testbed: Testbed, *, new_trials: bool = True) -> tuple[Source, str]:
    """The source of evidence, and the reason for it. Without `new_trials`, installed libraries are not checked."""
    source, why = _for_training(job, profile, testbed)
    return _within_libraries(testbed, source, why) if new_trials else (source, why)


def _for_training(job: Job, profile: Profile, testbed: Testbed) -> tuple[Source, str]:
    mode, trainer = testbed.settings.mode, testbed.trainer
    if not trainer.is_builtin and mode in ("slice", "trace"):
        raise InputError(f"trials.mode={mode} is allowed only with engine=torch. Use trials.mode=auto.")
    is_whole = whole.runs_whole(job)
    if is_whole and mode == "slice":
        raise InputError(
            f"trials.mode=slice is not allowed: {job.model.family} cannot be cut into slices. Use trials.mode=auto."
        )
    source, why = _within_reach(job.hardware, testbed)
    if trainer.runs_our_code and shape_of(job.model).image_tokens:
        if mode != "auto":
            raise InputError(f"trials.mode={mode} is not allowed: {_NO_IMAGES}. Use trials.mode=auto for a prediction.")
        return Source.PREDICTED, _NO_IMAGES
    if trainer.is_builtin and profile.context_parallel:
        return Source.PREDICTED, "the built-in engine can neither run nor trace context parallelism"
    if trainer.is_builtin:
        return Source.TRACED if is_whole and source is Source.PROFILED else source, why
    return _if_it_starts(job, testbed, source, why)


def with_context_parallelism(
    job: Job, profile: Profile, listed: Choices, testbed: Testbed, notes: list[str], *, runs_trials: bool
) -> Profile:
    """Adds CP, which the built-in engine lacks, to its profile when the job needs CP.

    For such a job, a prediction with CP is more useful than a trace or a single-GPU profile without it.
    """
    matters = max(listed) > 1 if listed else job.model.seq_length >= _LONG_SEQUENCE
    if not testbed.trainer.is_builtin or profile.context_parallel or not matters:
        return profile
    if runs_trials and (testbed.settings.mode != "auto" or _for_training(job, profile, testbed)[0] is Source.MEASURED):
        notes.append("The built-in engine has no context parallelism. To time it, use engine=megatron or torchtitan.")
        return profile
    return replace(profile, name=f"{profile.name} with context parallelism added", context_parallel=True)


def choose_serving_evidence(largest: Job, testbed: Testbed, *, new_trials: bool = True) -> tuple[Source, str]:
    """Inference is measured if its largest replica can run, and is predicted otherwise."""
    if testbed.settings.mode in ("slice", "trace"):
        return Source.PREDICTED, f"trials.mode={testbed.settings.mode} is for training only"
    source, why = _if_it_starts(largest, testbed, *_within_reach(largest.hardware, testbed))
    return _within_libraries(testbed, source, why) if new_trials else (source, why)


def _if_it_starts(job: Job, testbed: Testbed, source: Source, why: str) -> tuple[Source, str]:
    """The evidence for a trainer that cannot be traced or profiled: measured if it can start, or else predicted."""
    trainer, is_asked_for = testbed.trainer, testbed.settings.mode == "full"
    if source is not Source.MEASURED:
        lack: str | None = why
    elif trainer.needs_gpu and job.hardware.device.kind == "cpu" and not is_asked_for:
        lack = f"{trainer.key} cannot train on a CPU"
    else:
        lack = testbed.why_no_program(job)
    if lack and is_asked_for:
        raise InputError(f"trials.mode=full cannot run engine={trainer.key}: {lack}.")
    return (Source.PREDICTED, lack) if lack else (source, why)


def _within_libraries(testbed: Testbed, source: Source, why: str) -> tuple[Source, str]:
    """Falls back to a prediction if the built-in engine lacks torch or transformers. Other trainers have their own."""
    if not testbed.trainer.runs_our_code or source is Source.PREDICTED:
        return source, why
    if source is Source.TRACED:
        lack = abilities.why_no_traces()
    else:
        lack = abilities.why_no_ranks() if testbed.runs_this_python else None
    if lack and (mode := testbed.settings.mode) != "auto":
        raise InputError(f"trials.mode={mode} is not allowed: {lack}. Use trials.mode=auto for a prediction.")
    return (Source.PREDICTED, lack) if lack else (source, why)


def _within_reach(hardware: Hardware, testbed: Testbed) -> tuple[Source, str]:
    """The best source for the built-in engine, on this machine or on its cluster."""
    mode, backend = testbed.settings.mode, testbed.backend
    if not backend.is_remote or mode == "trace":
        return choose_source(mode, hardware, testbed.machine)
    if testbed.is_remote:
        return Source.PROFILED if mode == "slice" else Source.MEASURED, backend.how_trials_run
    if mode == "full":
        raise InputError(f"trials.mode=full on {backend.name} needs {backend.client}, which is not on the PATH.")
    source, why = choose_source(mode, hardware, testbed.machine)
    return source, f"{backend.client} is not on the PATH and {why}"


def choose_source(mode: Mode, hardware: Hardware, machine: Machine) -> tuple[Source, str]:
    """The best source for the built-in engine on this machine, and the reason for it."""
    no_device = _why_no_device(hardware, machine)
    lack = no_device or _why_too_few(hardware, machine)
    if mode == "full" and lack:
        raise InputError(f"trials.mode=full needs {hardware}, but {lack}. Use trials.mode=auto, or hardware=local.")
    if mode == "slice" and no_device:
        raise InputError(f"trials.mode=slice needs one {hardware.device.name}, but {no_device}. Use trials.mode=auto.")
    if mode in ("slice", "trace"):
        return Source.PROFILED if mode == "slice" else Source.TRACED, f"trials.mode={mode} asks for it"
    if lack:
        return Source.TRACED if no_device else Source.PROFILED, lack
    return Source.MEASURED, "this machine is the target"


def _why_no_device(hardware: Hardware, machine: Machine) -> str | None:
    device = hardware.device
    if device.kind == "cpu":
        return None
    if not machine.gpu_names:
        return "this machine has no GPU"
    if not device.is_called(machine.gpu_names[0]):
        return f"this machine has {machine.gpu_names[0]}"
    if device.memory_bytes > machine.gpu_memory_bytes * SAME_MEMORY:
        return f"this machine's GPUs have only {readable(machine.gpu_memory_bytes)}"
    return None


def _why_too_few(hardware: Hardware, machine: Machine) -> str | None:
    alike = len(list(takewhile(hardware.device.is_called, machine.gpu_names)))
    if hardware.device.kind == "cuda" and alike < hardware.gpus_per_node:
        return f"this machine has {counted(alike, 'such GPU')}"
    return "the job needs more than this one machine" if hardware.num_nodes > 1 else None
