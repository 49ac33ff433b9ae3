"""Checks the package versions and the GPUs, both on this machine and on the nodes."""

import platform
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hpsearch.backends.base import Advice, Backend
from hpsearch.config.catalog import file_of, find_device
from hpsearch.core.errors import SchedulerError
from hpsearch.core.hardware import Device, Hardware, is_slice
from hpsearch.core.job import Job
from hpsearch.core.libraries import OLDEST, why_too_old
from hpsearch.core.probe import ProbeReport, installed_versions
from hpsearch.core.recipe import Version
from hpsearch.core.units import GIB, readable
from hpsearch.report.doctor import Finding, Verdict
from hpsearch.search.evidence import SAME_MEMORY
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.base import Trainer

_MUCH_MORE_MEMORY = 1.1
_MEMORY_KEY = "search_config.train_settings.gpu_memory_gb"


def packages(job: Job, trainer: Trainer) -> list[str]:
    """Returns the packages whose versions can affect a trial."""
    return trainer.libraries(job) or [*OLDEST, *([trainer.releases.package] if trainer.releases else [])]


def check_versions(job: Job, testbed: Testbed) -> Finding:
    trainer, recipe = testbed.trainer, testbed.trainer.recipe
    versions = _own_versions(job, trainer)
    own = installed_versions(["hpsearch"])["hpsearch"] or "from a checkout"
    text = f"hpsearch {own}, {_listed(versions)}"
    if trainer.has_checkout:
        where = recipe.path or (recipe.installation and recipe.installation.packages)
        text += f". Trials are written for {trainer.title}" + f", in {where}" * bool(where)
    if testbed.runs_this_python and (unfit := _unfit(trainer.libraries(job), versions)):
        return Finding(Verdict.FAULT, "Versions", text, f"Run: pip install {unfit}")
    return Finding(Verdict.OK, "Versions", text)


def check_node_versions(job: Job, testbed: Testbed, reports: Sequence[ProbeReport]) -> Finding:
    check, versions, trainer = "Versions on the nodes", reports[0].versions, testbed.trainer
    if len(kinds := dict.fromkeys(_listed(report.versions) for report in reports)) > 1:
        fix = "Use a training_container, or a cluster.python on a shared file system."
        return Finding(Verdict.WARNING, check, f"the nodes differ. Some have {'; others have '.join(kinds)}", fix)
    text = _listed(versions)
    if unfit := _unfit(trainer.libraries(job), versions):
        return Finding(Verdict.FAULT, check, text, f"Set cluster.python, or run on the nodes: pip install {unfit}")
    if trainer.has_checkout and trainer.releases and not trainer.recipe.path:
        there = Version.of(versions.get(trainer.releases.package) or "")
        if there and there != trainer.recipe.version:
            text += f". Trials are written for {trainer.title}"
            return Finding(Verdict.WARNING, check, text, f"Set engine.version={there}.")
    if versions == _own_versions(job, trainer):
        return Finding(Verdict.OK, check, "the same as here")
    return Finding(Verdict.NOTE, check, f"{text}. Trials use these versions, which differ from this machine's")


def check_gpus(hardware: Hardware, testbed: Testbed) -> Finding:
    machine, backend, check = testbed.machine, testbed.backend, "GPUs"
    device = hardware.device
    planned = f"The search is for {_described(device)}"
    if hardware.problem:
        text, _, fix = hardware.problem.rpartition(". ")
        return Finding(Verdict.FAULT, check, text, fix)
    if testbed.is_remote and not (backend.includes_this_machine and machine.gpu_names):
        verdict = Verdict.NOTE if device.kind == "cpu" else Verdict.OK
        return Finding(verdict, check, f"{_offered(backend)}. {planned}")
    if machine.gpu_problem and not machine.gpu_names:
        fix = "Make `nvidia-smi` work on this machine. After an upgrade of the driver, that takes a reboot."
        return Finding(Verdict.FAULT, check, machine.gpu_problem, fix)
    if not machine.gpu_names:
        evidence = "" if device.kind == "cpu" else ", so step times can only be predicted here"
        return Finding(Verdict.NOTE, check, f"this machine has no GPU. {planned}{evidence}")
    name, driver = machine.gpu_names[0], f", under driver {machine.gpu_driver}" * bool(machine.gpu_driver)
    found = f"{_counts(machine.gpu_names)}{driver}. {_match(name, machine.gpu_memory_bytes)}"
    if not device.is_called(name):
        return Finding(Verdict.NOTE, check, f"{found}. {planned}, which cannot be timed on these GPUs")
    return Finding(Verdict.OK, check, found)


def check_node_gpus(hardware: Hardware, advice: Advice, reports: Sequence[ProbeReport]) -> Finding:
    """Compares the GPU that the search is planned for with the GPUs that torch found on the nodes."""
    check, planned = "GPUs on the nodes", hardware.device
    name, memory = reports[0].gpu_name, min(report.gpu_memory_bytes for report in reports)
    found = f"{_counts([report.gpu_name for report in reports])}. {_match(name, memory)}"
    if len({report.gpu_name for report in reports}) > 1:
        fix = f"{advice.one_kind_of_gpu}."
        return Finding(Verdict.FAULT, check, f"{found}. Timings from different GPUs cannot be compared", fix)
    card, size = find_device(name, memory / GIB), f"{_MEMORY_KEY}={memory / GIB:.0f}"
    if is_slice(name):
        fix = f"{advice.whole_gpus} For one slice, set {size}."
    elif card and 1 / _MUCH_MORE_MEMORY < card.memory_bytes / memory < SAME_MEMORY:
        fix = f"Set hardware={file_of(card)}."
    else:
        fix = f"Set hardware={file_of(card) if card else 'unknown_gpu'} {size}."
    is_other = is_slice(name) != is_slice(planned.name) or (planned.peak_is_known and not planned.is_called(name))
    text = f"{found}. The search is for {_described(planned)}"
    if hardware.problem and not is_slice(planned.name):
        return Finding(Verdict.NOTE, check, found, fix)
    if is_other or planned.memory_bytes > memory * SAME_MEMORY:
        return Finding(Verdict.FAULT, check, text, fix)
    if planned.memory_bytes * _MUCH_MORE_MEMORY < memory:
        return Finding(Verdict.WARNING, check, f"{text}, and trials are limited to that much memory", fix)
    return Finding(Verdict.OK, check, found)


def notes_on_settings(notes: Sequence[str]) -> Iterator[Finding]:
    for note in notes:
        text = note.removeprefix("Warning: ")
        yield Finding(Verdict.NOTE if text == note else Verdict.WARNING, "Settings", text)


def _offered(backend: Backend) -> str:
    try:
        kinds = dict.fromkeys(f"{offer.gpus} x {offer.type or 'an unnamed GPU'}" for offer in backend.offered_gpus())
    except SchedulerError:  # the Scheduler check reports this error
        return f"{backend.name} could not be asked for its GPUs"
    return f"the nodes have {' or '.join(kinds)}" if kinds else f"{backend.name} shows no GPU on the nodes"


def _unfit(needed: Sequence[str], versions: Mapping[str, str | None]) -> str:
    """Returns pip's arguments for the needed packages that are missing or too old."""
    oldest = {name: f"{name}>={release}" for name, release in OLDEST.items()}
    found = {name: versions.get(name) for name in needed}
    unfit = [name for name, version in found.items() if not version or (name in OLDEST and why_too_old(name, version))]
    return shlex.join(oldest.get(name, name) for name in unfit)


def _own_versions(job: Job, trainer: Trainer) -> dict[str, str | None]:
    return {"Python": platform.python_version(), **installed_versions(packages(job, trainer))}


def _listed(versions: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in versions.items())


def _counts(names: Sequence[str]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in Counter(names).items())


def _described(device: Device) -> str:
    return "CPU ranks" if device.kind == "cpu" else f"{device.name}, with {readable(device.memory_bytes)}"


def _match(name: str, memory_bytes: int) -> str:
    if is_slice(name):
        match = "is a MIG slice, so it cannot train together with other GPUs"
    elif card := find_device(name, memory_bytes / GIB):
        match = f"is matched to {card.name} (hardware={file_of(card)})"
    else:
        match = "matches no file of conf/hardware/, so predictions for it are rough"
    return f"The first GPU has {readable(memory_bytes)} and {match}"
