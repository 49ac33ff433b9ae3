"""Checks that the chosen trainer takes steps, and that hpsearch can read their times from its log."""

import re
from dataclasses import replace

from hpsearch.actions.doctor.site import Site
from hpsearch.actions.doctor.toy import small_job
from hpsearch.actions.trials import engine_for
from hpsearch.backends.launch import NotStartedError
from hpsearch.core.errors import HpsearchError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.trial import Order, Outcome, Source, Status
from hpsearch.core.units import counted
from hpsearch.report.doctor import Finding, Verdict
from hpsearch.trainers import outcomes
from hpsearch.trainers.base import Trainer

_CHECK = "Trainer"
_STEPS = 5
_WANTS_A_GPU = re.compile("cuda|gpu|nvidia|nccl", re.IGNORECASE)


def check_trainer(site: Site) -> Finding:
    """Raises NotStartedError if its job waits for too long."""
    trainer, name = site.testbed.trainer, site.testbed.trainer.name
    try:
        if lack := site.testbed.why_no_program(site.workload.job):
            return Finding(Verdict.FAULT, _CHECK, f"{name} cannot be started: {lack}", _how_to_start(trainer))
        if trainer.needs_gpu and _is_kept_off_cpus(site):
            fix = "Run the doctor where the GPUs are, or set trials.mode=full to try the trainer on CPU ranks anyway."
            return Finding(Verdict.SKIPPED, _CHECK, f"{name} cannot train on a CPU unless it has been patched", fix)
        if isinstance(small := small_job(site.workload, trainer, site.hardware), str):
            fix = "Run a search with limit_search_runs=1, or the doctor with a smaller search_config."
            return Finding(Verdict.SKIPPED, _CHECK, f"no small test job for {name} runs on {site.place}. {small}", fix)
        job, layout = small
        outcome = _take_steps(site, job, layout)
    except NotStartedError:
        raise
    except (HpsearchError, OSError) as error:
        return Finding(Verdict.FAULT, _CHECK, f"{name} could not be started. {error}", _how_to_start(trainer))
    model = f"{job.model.family} with {counted(job.model.total_layers, 'layer')} of width {job.model.hidden_size}"
    return _judged(site, outcome, name, f"{model}, as {layout.name} on {site.place}")


def _is_kept_off_cpus(site: Site) -> bool:
    return site.hardware.device.kind == "cpu" and site.testbed.settings.mode != "full"


def _take_steps(site: Site, job: Job, layout: Layout) -> Outcome:
    settings = site.testbed.settings
    settings = replace(settings, max_steps=_STEPS, max_minutes=site.run_seconds / 60, compile=False)
    testbed = replace(site.testbed, backend=site.backend, settings=settings)
    with site.launcher() as launcher:
        engine = engine_for(job, testbed, Source.MEASURED, launcher, site.folder / "cache")
        outcome = engine.run(Order(layout), None, site.folder / "trainer")
    if outcome.time_limit and launcher.latest:  # the usual message names max_minutes_per_run, which is not used here
        words = outcomes.last_words(launcher.latest, 0)
        return replace(outcome, message=f"too few steps were seen in {site.run_seconds:g} s. {words}")
    return outcome


def _judged(site: Site, outcome: Outcome, name: str, job: str) -> Finding:
    is_external, real = not site.testbed.trainer.runs_our_code, site.workload.job.hardware
    logs = f"The script and its output are in {site.folder / 'trainer'}."
    if outcome.status is Status.OK:
        memory = outcome.device_bytes or outcome.allocated_bytes
        read = "step times and peak memory were" if memory else "step times, but no peak memory, were"
        return Finding(Verdict.OK, _CHECK, f"{name} took steps of {job}. Its {read} read")
    if unsettled := re.match(rf"{outcomes.UNSETTLED} after (\d+)", outcome.message):
        if (steps := int(unsettled[1])) < _STEPS:
            text = f"{name} printed times for only {counted(steps, 'step')} of the {_STEPS} that it was asked to run"
            return Finding(Verdict.WARNING, _CHECK, text, "Have it log every step. A trial needs at least three.")
        return Finding(Verdict.OK, _CHECK, f"{name} took steps of {job}. Its step times were read, but did not settle")
    text = f"{name} failed on {job}: {outcome.message}"
    if is_external and site.hardware.device.kind != real.device.kind and _WANTS_A_GPU.search(outcome.message):
        return Finding(Verdict.SKIPPED, _CHECK, text, "Run the doctor where the GPUs are.")
    if is_external and outcome.status is Status.OOM and site.hardware.world_size < real.world_size:
        fix = f"It may need all {real.world_size} devices. To check that, run a search with limit_search_runs=1."
        return Finding(Verdict.SKIPPED, _CHECK, text, fix)
    return Finding(Verdict.FAULT, _CHECK, text, f"{_fix(site, outcome)} {logs}")


def _fix(site: Site, outcome: Outcome) -> str:
    trainer = site.testbed.trainer
    pattern = "Have it print `step_time: SECONDS` after each step, or set engine.step_time_pattern to what it prints."
    if not trainer.is_users_command:
        pattern = "If it did take steps, set engine.step_time_pattern to what it prints."
    if outcome.status is Status.TIMEOUT:
        return "If the trainer is only slow to start, set trials.stall_seconds=600." + f" {pattern}" * (
            not trainer.runs_our_code
        )
    if outcome.status is Status.HOST_OOM:
        return site.backend.advice.host_memory
    if outcome.status is Status.OOM:
        return "Check that no other process holds the device's memory."
    if "step_time_pattern" in outcome.message or "no positive number" in outcome.message:
        return pattern
    if outcome.message.startswith("asked for"):
        return "Pass that value on to the trainer, with a placeholder or its HPSEARCH_ variable."
    return _how_to_start(trainer)


def _how_to_start(trainer: Trainer) -> str:
    if trainer.is_users_command:
        return "Correct engine.command, or the environment that it runs in."
    if not trainer.runs_our_code:
        return "Install the trainer or set engine.path to its checkout. Check production.command and engine.version."
    return "Correct any fault above. Check that the ranks' Python has hpsearch's dependencies."
