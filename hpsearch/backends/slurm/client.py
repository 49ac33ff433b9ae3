"""Runs Slurm's commands."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpsearch.backends.patience import NoAnswerError, RefusalError, run_client
from hpsearch.core.units import in_seconds

NO_ANSWER = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|Connection refused"
    "|Resource temporarily unavailable|backup controller in standby|Unable to confirm allocation.*(?:connect|timed)"
)


@dataclass(frozen=True)
class JobState:
    id: str
    state: str
    reason: str  # why it is pending
    restarts: int
    seconds: float  # how long it has run


def call(
    *command: str, folder: Path | None = None, environment: dict[str, str] | None = None, remarks: bool = False
) -> str:
    """With `remarks`, the answer includes what the command writes to stderr."""
    # Defaults such as SQUEUE_PARTITION or SCANCEL_INTERACTIVE would hide our jobs, or wait for an answer.
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))
    }
    done = run_client(command, folder=folder, environment=environment or plain)
    if done.returncode:
        message = " ".join(done.stderr.split()) or f"{command[0]} exited with code {done.returncode}"
        raise (NoAnswerError if NO_ANSWER.search(message) else RefusalError)(message)
    return done.stdout + done.stderr * remarks


def find_job(name: str) -> JobState | None:
    """Finds a job by its name, which is known even before submission. Slurm forgets a job minutes after it ends."""
    fields = "JobID:|,State:|,RestartCnt:|,TimeUsed:|,Reason:"
    lines = call(
        "squeue", "--noheader", f"--user={os.getuid()}", "--states=all", f"--name={name}", f"--Format={fields}"
    )
    if not lines.strip():
        return None
    number, state, restarts, used, reason = (part.strip() for part in lines.splitlines()[0].split("|", 4))
    return JobState(number, state.split()[0], reason, int(restarts), in_seconds(used))


def cancel(name: str) -> None:
    call("scancel", f"--user={os.getuid()}", f"--name={name}")
