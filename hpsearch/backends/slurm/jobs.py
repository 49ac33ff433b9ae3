"""From a login node, runs each launch as an sbatch job, which keeps running if the controller is killed."""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hpsearch.backends.launch import STOP_FILE, Ending, Launch, Watcher
from hpsearch.backends.patience import Answer, RefusalError, patiently
from hpsearch.backends.slurm import client
from hpsearch.backends.slurm.client import JobState
from hpsearch.backends.slurm.cluster import SlurmCluster
from hpsearch.backends.slurm.endings import is_overdue, not_started, read_ending
from hpsearch.backends.slurm.scripts import EXIT_FILE, JOB_SCRIPT, write_trial_scripts
from hpsearch.backends.submitter import Submitter
from hpsearch.backends.watchdog import Watchdog
from hpsearch.core.errors import SchedulerError
from hpsearch.core.files import tail, write_atomically
from hpsearch.core.units import counted, in_seconds

NAME_FILE = "job_name"  # this file exists from before the job is submitted until its end has been seen
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "BOOT_FAIL"}
_MAY_BE_REQUEUED = {"PREEMPTED", "NODE_FAIL"}
_NEVER_STARTS = re.compile(r"Partition(TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|.*PerJob.*|.*NotAllowed")
_FORECAST = re.compile(r"to start at (?P<start>\S+) .* in partition (?P<partition>\S+)")
_WATCH_SECONDS = 0.2
_FILE_SYSTEM_LAG_SECONDS = 60  # NFS can take this long to show what another machine wrote


def cancel_left_over(folder: Path) -> bool:
    """Cancels the job that a killed controller left in this folder, if it left one."""
    if not (name := tail(folder / NAME_FILE)):
        return False
    client.cancel(name)
    (folder / NAME_FILE).unlink(missing_ok=True)
    return True


def _what_was_asked(launch: Launch) -> str:
    script = launch.folder / JOB_SCRIPT
    options = re.findall(r"^#SBATCH (--(?!job-name|output|open-mode|ignore-pbs)\S+)", tail(script), re.MULTILINE)
    keys = "num_nodes, gpus_per_node, max_minutes_per_run and the keys under cluster"
    return f"It asked for {' '.join(options)}, which follow from {keys}. See {script}."


def _beyond_limits(partition: str, script: Path) -> str | None:
    """Unless a site enforces a partition's limits, Slurm accepts a job that exceeds them, and lets it wait for ever."""
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", tail(script), re.MULTILINE))
    if "qos" in asked:  # which may lift them
        return None
    try:
        limits = dict(re.findall(r"(\w+)=(\S+)", client.call("scontrol", "show", "partition", partition)))
    except RefusalError:  # a site may keep them private
        return None
    longest, most_nodes = limits.get("MaxTime", ""), limits.get("MaxNodes", "")
    if 0 < in_seconds(longest) < in_seconds(asked["time"]):
        return f"partition {partition} has MaxTime={longest}"
    if most_nodes.isdecimal() and int(most_nodes) < int(asked["nodes"]):
        return f"partition {partition} has MaxNodes={most_nodes}"
    return None


class JobLauncher(Submitter):
    def __init__(self, cluster: SlurmCluster, tell: Callable[[str], None]) -> None:
        super().__init__(threading.Event(), tell)
        self._cluster = cluster

    def _withdraw(self, folder: Path) -> None:
        cancel_left_over(folder)

    def _how_to_withdraw(self, folder: Path) -> str:
        return f"Run: scancel --name={tail(folder / NAME_FILE)}"

    def admit(self, launch: Launch) -> str:
        name = f"{self._cluster.job_name_prefix}test"
        script = write_trial_scripts(self._cluster, launch, name)
        try:
            answer = self._patiently(lambda: self._sbatch(launch, name, "--test-only"))
        except RefusalError as error:
            raise SchedulerError(f"Slurm refused a job: {error}.\n{_what_was_asked(launch)}") from None
        forecast = _FORECAST.search(answer)
        if forecast and (excess := self._patiently(lambda: _beyond_limits(forecast["partition"], script))):
            raise SchedulerError(f"Slurm will never start a job: {excess}.\n{_what_was_asked(launch)}")
        version = client.call("sbatch", "--version").strip().rpartition(" ")[2]
        where = f" in partition {forecast['partition']}, and would start it at {forecast['start']}" if forecast else ""
        return f"Slurm {version} accepts a trial's job on {counted(launch.nodes, 'node')}{where}"

    def can_rejoin(self, folder: Path) -> bool:
        return (folder / NAME_FILE).exists()

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        folder = launch.folder
        self._live.add(folder)
        name = tail(folder / NAME_FILE)
        if name and ((folder / EXIT_FILE).exists() or self._find(name)):
            self._tell(f"Rejoined the job {name}.")
        else:
            name = self._submit(launch)
        ending = self._follow(name, launch, watcher)
        (folder / NAME_FILE).unlink(missing_ok=True)
        self._live.discard(folder)
        return ending

    def _submit(self, launch: Launch) -> str:
        label = re.sub(r"[^\w.-]", "_", launch.label, flags=re.ASCII)
        name = f"{self._cluster.job_name_prefix}{label}-{secrets.token_hex(4)}"
        write_trial_scripts(self._cluster, launch, name)

        def submit() -> None:
            if tail(launch.folder / NAME_FILE) == name and client.find_job(name):
                return  # the job was submitted, and only sbatch's answer was lost
            with self._submitting:
                if self._closing.is_set():
                    raise RuntimeError("the launcher is closed")
                write_atomically(launch.folder / NAME_FILE, name)
                self._sbatch(launch, name)

        try:
            self._patiently(submit)
        except RefusalError as error:
            (launch.folder / NAME_FILE).unlink(missing_ok=True)
            raise SchedulerError(f"Slurm refused a job: {error}\n{_what_was_asked(launch)}") from None
        return name

    def _sbatch(self, launch: Launch, name: str, *options: str) -> str:
        # If the controller is itself a job, what Slurm told it about that job would mislead the new one's srun.
        own = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_") or key == "SLURM_CONF"}
        command = ["sbatch", *options, f"--job-name={name}", f"--nodes={launch.nodes}", "--export=ALL", JOB_SCRIPT]
        return client.call(*command, folder=launch.folder, environment=own | self._cluster.secrets, remarks=True)

    def _follow(self, name: str, launch: Launch, watcher: Watcher | None) -> Ending:
        job = self._find(name)
        verdict = Ending("stopped") if (launch.folder / STOP_FILE).exists() else None
        watchdog, seconds, told, start = None, 0.0, "", time.monotonic()
        while job and job.state not in _ENDED:
            if verdict:
                self._cancel(name)
                self._closing.wait(min(self._cluster.poll_seconds, 1))
            elif job.restarts > self._cluster.retries:
                verdict = Ending("failed", exit_code=1, detail=f"Slurm requeued it {job.restarts} times")
            elif is_overdue(launch, start):
                cancel_left_over(launch.folder)
                raise not_started(launch, f"job {job.id}", job.reason if job.state == "PENDING" else "")
            elif job.state == "RUNNING":
                watchdog = watchdog or Watchdog(launch)
                verdict = self._watch(launch, watcher, watchdog)
            elif job.state == "PENDING" and _NEVER_STARTS.fullmatch(job.reason):
                raise SchedulerError(f"Slurm will never start a job: {job.reason}.\n{_what_was_asked(launch)}")
            else:
                if job.state == "PENDING" and job.reason not in ("None", told):
                    self._tell(f"Job {job.id} is waiting: {(told := job.reason)}.")
                self._closing.wait(1 if job.state == "COMPLETING" else self._cluster.poll_seconds)
            earlier, job = job, self._find(name)
            seconds = max(seconds, job.seconds if job else 0)
            if job and (job.state != "RUNNING" or job.restarts != earlier.restarts):
                watchdog = None  # time spent pending, suspended or on a lost attempt does not count against the trial
            if job and job.state == earlier.state in _MAY_BE_REQUEUED:
                self._cancel(name)  # Slurm has not requeued it, and must not do so after we have submitted a new job
                break
        if job and job.state in ("COMPLETED", "FAILED") and not verdict:
            self._await(launch.folder / EXIT_FILE)
        ending = verdict or read_ending(launch.folder, job.state if job else "")
        return replace(ending, seconds=max(seconds, job.seconds if job else 0))

    def _watch(self, launch: Launch, watcher: Watcher | None, watchdog: Watchdog) -> Ending | None:
        """Watches the trial's files, which puts no load on Slurm, until it is time to poll Slurm again."""
        until = time.monotonic() + self._cluster.poll_seconds
        while not self._closing.wait(_WATCH_SECONDS) and time.monotonic() < until:
            if (launch.folder / EXIT_FILE).exists():
                break
            if watcher and watcher():
                (launch.folder / STOP_FILE).touch()  # so that a later controller knows who cancelled it
                return Ending("stopped")
            if verdict := watchdog.verdict():
                return verdict
        return None

    def _await(self, path: Path) -> None:
        until = time.monotonic() + _FILE_SYSTEM_LAG_SECONDS
        while not path.exists() and time.monotonic() < until and not self._closing.wait(_WATCH_SECONDS):
            with suppress(OSError):
                list(path.parent.iterdir())  # listing the folder refreshes an NFS client's cache

    def _find(self, name: str) -> JobState | None:
        return self._patiently(lambda: client.find_job(name))

    def _cancel(self, name: str) -> None:
        self._patiently(lambda: client.cancel(name))

    def _patiently(self, ask: Callable[[], Answer]) -> Answer:
        return patiently(ask, self._closing, self._cluster.patience_seconds, "Slurm")
