"""action=doctor checks, in a minute or two, that this machine or cluster has everything that a search needs."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hpsearch.actions.doctor.inventory import check_gpus, check_versions, notes_on_settings
from hpsearch.actions.doctor.ranks import check_ranks
from hpsearch.actions.doctor.scheduler import check_scheduler
from hpsearch.actions.doctor.site import Site
from hpsearch.actions.doctor.trainer import check_trainer
from hpsearch.backends.launch import Launcher, NotStartedError, SilenceError
from hpsearch.backends.local import LocalLauncher
from hpsearch.backends.registry import BACKENDS
from hpsearch.config.compose import Given
from hpsearch.config.request import Request, build_request
from hpsearch.config.settings import Settings
from hpsearch.core.errors import HpsearchError, SchedulerError
from hpsearch.core.hardware import Machine
from hpsearch.core.secrets import secret_values
from hpsearch.report.doctor import Finding, Verdict, conclusion, show_finding
from hpsearch.report.terminal import say

_CHECK_THE_JOB = "Correct the setting that this error points to: a key under cluster, or training_container."


def run(settings: Settings, given: Given, machine: Machine) -> Request:
    """The doctor writes only to a new folder, so it takes no lock and can run at the same time as a search."""
    outage = None
    try:
        request = build_request(settings, given, machine)
    except SilenceError as error:
        outage = Finding(Verdict.FAULT, "Scheduler", str(error), BACKENDS[settings.cluster.type].advice.no_answer)
        request = build_request(settings, given, replace(machine, backends=frozenset()))
    findings, secrets = [], secret_values(request.testbed.backend.cluster.secrets)
    with LocalLauncher() as local:
        for finding in _findings(request, local, outage):
            show_finding(finding, secrets)
            findings.append(finding)
    if faults := [finding for finding in findings if finding.verdict is Verdict.FAULT]:
        raise HpsearchError(f"{conclusion(findings)}\n{faults[0].line(secrets)}")
    say(conclusion(findings), "bold")
    return request


def _findings(request: Request, local: Launcher, outage: Finding | None) -> Iterator[Finding]:
    testbed, cluster = request.testbed, request.testbed.backend.cluster
    yield check_versions(request.job, testbed)
    yield check_gpus(request.job.hardware, testbed)
    yield from notes_on_settings(request.deployment.notes)
    try:
        site = Site(request.training, testbed, _new_folder(request.folder / "doctor"), local)
    except OSError as error:
        fix = "Set base_results_dir to a folder that you can write to, and that the nodes can see."
        yield Finding(Verdict.FAULT, "Results folder", str(error), fix)
        yield from _skipped(["Scheduler", "Ranks", "Trainer"], "this check needs the results folder")
        return
    try:
        yield outage or check_scheduler(site)
    except SilenceError as error:
        yield Finding(Verdict.FAULT, "Scheduler", str(error), testbed.backend.advice.no_answer)
        site = replace(site, testbed=replace(testbed, machine=replace(testbed.machine, backends=frozenset())))
    if site.is_here and testbed.backend.is_remote and (cluster.container or cluster.setup):
        yield from _skipped(["Ranks", "Trainer"], "the container and cluster.setup can be tried only on the cluster")
    else:
        yield from _launches(site)
    yield Finding(Verdict.NOTE, "Logs", f"the scripts and logs of these checks are in {site.folder}/")


def _launches(site: Site) -> Iterator[Finding]:
    try:
        findings = list(check_ranks(site))
    except NotStartedError as error:
        yield Finding(Verdict.SKIPPED, "Ranks", str(error), site.backend.advice.long_wait)
        yield from _skipped(["Trainer"], "the job for this check would wait as long as the one for Ranks")
        return
    except (SchedulerError, OSError) as error:
        yield Finding(Verdict.FAULT, "Ranks", str(error), _CHECK_THE_JOB)
        yield from _skipped(["Trainer"], "the job for this check would fail like the one for Ranks")
        return
    yield from findings
    try:
        yield check_trainer(replace(site, ranks_fail=findings[-1].verdict is Verdict.FAULT))
    except NotStartedError as error:
        yield Finding(Verdict.SKIPPED, "Trainer", str(error), site.backend.advice.long_wait)


def _skipped(checks: list[str], why: str) -> list[Finding]:
    return [Finding(Verdict.SKIPPED, check, why) for check in checks]


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir=parent))
    folder.chmod(parent.stat().st_mode)
    return folder.absolute()
