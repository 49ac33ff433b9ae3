"""Works out why a job or a step ended, from its state in Slurm and from what Slurm wrote in its log."""

import re
import signal
import time
from pathlib import Path

from hpsearch.backends.launch import Ending, Launch, NotStartedError
from hpsearch.backends.slurm.client import NO_ANSWER
from hpsearch.backends.slurm.scripts import EXIT_FILE, JOB_LOG, NEW_ATTEMPT, STARTED_FILE
from hpsearch.core.errors import SchedulerError
from hpsearch.core.files import tail

# Each row has a job state, the equivalent text in a log, and the ending. The first row that matches is the cause.
_CAUSES = (
    ("NODE_FAIL|BOOT_FAIL", "DUE TO NODE FAILURE|Node failure on", Ending("lost", detail="a node failed")),
    ("PREEMPTED", "DUE TO PREEMPTION|DUE TO JOB REQUEUE", Ending("lost", detail="it was preempted")),
    ("OUT_OF_MEMORY", "oom[-_]kill|Out Of Memory|Exceeded (job|step) memory", Ending("host_oom")),
    ("TIMEOUT|DEADLINE", "DUE TO TIME LIMIT", Ending("timeout", detail="Slurm's time limit (cluster.time_limit)")),
    ("CANCELLED", r"\*\*\* JOB \d+ ON \S+ CANCELLED", Ending("lost", detail="someone else cancelled its job")),
)
_TASK_FAILED = re.compile(r"srun: error: \S+: tasks? (\d+)\S*: (?:Exited with exit code (\d+)|(.+))")
_SIGNALS = {signal.strsignal(number): int(number) for number in signal.Signals}


def is_overdue(launch: Launch, start: float) -> bool:
    """Returns whether the launch has used up its `wait_seconds` since `start`, a monotonic time, without starting."""
    is_late = launch.wait_seconds is not None and time.monotonic() - start > launch.wait_seconds
    return is_late and not (launch.folder / STARTED_FILE).exists()


def not_started(launch: Launch, what: str, reason: str = "") -> NotStartedError:
    last_line = tail(launch.folder / JOB_LOG).rpartition(NEW_ATTEMPT)[2].strip().rpartition("\n")[2]
    why = f" ({reason or last_line})" if reason or last_line else ""
    return NotStartedError(f"{what} had not started after {launch.wait_seconds:g} s{why}, and was cancelled")


def read_ending(folder: Path, state: str = "") -> Ending:
    """The state is empty for a step, and for a job that Slurm has forgotten."""
    log, code = tail(folder / JOB_LOG).rpartition(NEW_ATTEMPT)[2], tail(folder / EXIT_FILE).strip()
    if state == "COMPLETED":
        return Ending("finished")
    for states, words, ending in _CAUSES:
        if re.fullmatch(states, state) or re.search(words, log):
            return ending
    if not (folder / STARTED_FILE).exists():
        if NO_ANSWER.search(log):
            return Ending("lost", detail="Slurm did not answer")
        cause = " ".join(log.split())[-500:] or f"it left no log. Do the nodes share {folder}?"
        hint = " srun's options come from training_container and cluster.srun_args." * ("unrecognized option" in cause)
        raise SchedulerError(f"A trial could not start: {cause}{hint}")
    if failed := _TASK_FAILED.search(log):
        number = _SIGNALS.get((failed[3] or "").removesuffix(" (core dumped)").strip(), 0)
        return Ending("failed", int(failed[1]), int(failed[2] or -number or 1))
    if not code.isdigit():
        return Ending("lost", detail="its job vanished")
    return Ending("failed", exit_code=int(code)) if int(code) else Ending("finished")
