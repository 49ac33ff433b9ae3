"""Reads the key `observations`: runs of the user's trainer, from a CSV or from the results of earlier searches."""

from pathlib import Path

from hpsearch.config.layouts import REQUIRED_COLUMNS, Case, read_case
from hpsearch.config.spreadsheet import Row, read_sheet
from hpsearch.config.stored_runs import runs_in_folder
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.observed import Observed
from hpsearch.core.units import GIB, counted
from hpsearch.plan.rules import refusal

_RAN_OUT = {"ok": False, "oom": True}


def read_observations(path: Path, notes: list[str], job: Job | None = None) -> list[Observed]:
    """`job` is the job whose predictions the runs will correct. It is None if there are several."""
    if path.is_dir():
        return runs_in_folder(path, notes, job)
    if job and job.finetuning and path.exists():
        raise InputError(
            f"observations={path} is not allowed: a CSV cannot describe fine-tuning runs. Give a results folder."
        )
    found, skipped = [], []
    for number, row in enumerate(read_sheet(path, REQUIRED_COLUMNS).rows, 1):
        try:
            case = read_case(row, path.parent)
            if reason := refusal(case.job, case.profile, case.layout):
                raise InputError(reason)
            found.append(observed_in(row, case))
        except InputError as error:
            skipped.append(f"row {number}, since {str(error).rstrip('.')}")
    if not found:
        raise InputError(f"observations={path} has no run to learn from{''.join(f': {why}' for why in skipped[:1])}.")
    left_out = f" {counted(len(skipped), 'row')} could not be used, such as {skipped[0]}." if skipped else ""
    notes.append(f"Predictions are corrected by {counted(len(found), 'run')} of {path}.{left_out}")
    return found


def observed_in(row: Row, case: Case) -> Observed:
    status, seconds, peak = (
        (row.text("status") or "ok").lower(),
        row.positive("step_time_s"),
        row.positive("peak_memory_gib"),
    )
    if status not in _RAN_OUT or (status == "ok" and not (seconds or peak or row.text("status"))):
        raise InputError("it has no step_time_s, no peak_memory_gib, and no status of ok or oom")
    kind, size = (row.text("peak_memory_kind") or "").lower(), peak * GIB if peak and status == "ok" else None
    return Observed(
        job=case.job,
        layout=case.layout,
        seconds=seconds if status == "ok" else None,
        allocated_bytes=size if kind == "allocated" else None,
        reserved_bytes=size if kind == "reserved" else None,
        ran_out_of_memory=_RAN_OUT[status],
    )
