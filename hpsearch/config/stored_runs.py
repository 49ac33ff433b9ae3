"""Reads the measured trials of earlier searches as observed runs."""

from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from hpsearch.config.catalog import find_device, load_device
from hpsearch.config.validation import validated
from hpsearch.core.errors import InputError
from hpsearch.core.finetuning import Finetuning
from hpsearch.core.hardware import Device, Hardware
from hpsearch.core.identity import fingerprint, identity_of
from hpsearch.core.job import Job
from hpsearch.core.model import Model
from hpsearch.core.numerics import Numerics
from hpsearch.core.observed import Observed
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.core.units import GIB, counted
from hpsearch.models import FAMILIES
from hpsearch.search.store import STORE_FILE, stored_searches

_ENDINGS = (Status.OK, Status.PRUNED, Status.OOM)


def runs_in_folder(folder: Path, notes: list[str], job: Job | None) -> list[Observed]:
    """Reads the trials in one model's results folder, or in all the results folders below `folder`."""
    found, causes = list[Observed](), list[str]()
    journals = sorted((*folder.glob(STORE_FILE), *folder.glob(f"*/{STORE_FILE}"), *folder.glob(f"*/*/{STORE_FILE}")))
    for identity, trials in (search for path in journals for search in stored_searches(path)):
        if identity.get("source") == Source.MEASURED and "generation" not in identity:
            try:
                found += _runs(_job_of(identity, job), trials)
            except InputError as error:
                causes.append(str(error).rstrip("."))
    why = "".join(f" One search is left out, since {cause}." for cause in causes[:1])
    if not found:
        raise InputError(f"observations={folder} holds no measured trial of a training search to learn from.{why}")
    notes.append(f"Predictions are corrected by {counted(len(found), 'trial')} in {folder}.{why}")
    return found


def _runs(job: Job, trials: list[Trial]) -> Iterator[Observed]:
    for trial in trials:
        outcome, context = trial.outcome, job.hardware.device.context_gib * GIB
        if outcome.status in _ENDINGS and not trial.layout.extras:
            has_run = outcome.status is not Status.OOM
            yield Observed(
                job=job,
                layout=trial.layout,
                seconds=outcome.step_time if has_run else None,
                allocated_bytes=outcome.allocated_bytes if has_run else None,
                reserved_bytes=max(outcome.device_bytes - context, 0) if has_run and outcome.device_bytes else None,
                ran_out_of_memory=not has_run,
            )


def _job_of(identity: dict[str, Any], like: Job | None) -> Job:
    numerics = {one.name: identity[one.name] for one in fields(Numerics) if one.name in identity}
    job = Job(
        model=_model(identity["model"], like),
        hardware=Hardware(_device(identity["device"], like), identity["num_nodes"], identity["gpus_per_node"]),
        global_batch_size=identity["global_batch_size"],
        precision=identity["precision"],
        numerics=Numerics(**numerics),
        finetuning=_finetuning(identity["engine"].get("workload"), like),
    )
    if job.precision not in job.hardware.device.peak_tflops:
        raise InputError(f"{job.hardware.device.name} is not known to have {job.precision}")
    return replace(job, flash_attention=like.flash_attention if like else job.has_flash_kernel)


def _model(stored: dict[str, Any], like: Job | None) -> Model:
    if like and fingerprint(identity_of(like.model)) == fingerprint(stored):
        return like.model
    if (family := FAMILIES.get(stored["family"])) and not stored["inspected"]:
        shape = validated(family, {one.name: stored[one.name] for one in fields(family) if one.name in stored})
        if fingerprint(identity_of(model := shape.build())) == fingerprint(stored):
            return model
    raise InputError(f"its model, a {stored['family']}, cannot be built from what is stored")


def _device(stored: tuple[str, str, float], like: Job | None) -> Device:
    kind, name, memory_gb = stored
    if like and like.hardware.device.name == name:
        return replace(like.hardware.device, memory_gb=memory_gb)
    if like and like.hardware.device.kind != kind:
        raise InputError(f"it ran on {name}, which says nothing about {like.hardware.device.name}")
    if not (device := load_device("cpu") if kind == "cpu" else find_device(name, memory_gb)):
        raise InputError(f"conf/hardware/ has no file for {name}")
    return replace(device, memory_gb=memory_gb)


def _finetuning(stored: dict[str, Any] | None, like: Job | None) -> Finetuning | None:
    own = like.finetuning if like else None
    if not (stored or own):
        return None
    if not (stored and own) or stored["samples"] != fingerprint({"samples": own.samples}):
        raise InputError("it ran another workload or other samples")
    return replace(validated(Finetuning, stored | {"samples": ()}), samples=own.samples)
