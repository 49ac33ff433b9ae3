"""--multirun: one whole run for each job of a sweep, one after another."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from hpsearch.actions import dispatch
from hpsearch.config.compose import literal, load_settings
from hpsearch.config.machine import detect_machine
from hpsearch.config.request import build_request
from hpsearch.config.short_keys import full_key
from hpsearch.config.sweep import SweepJob
from hpsearch.config.validation import shown
from hpsearch.core.errors import HpsearchError, InputError
from hpsearch.core.hardware import Machine
from hpsearch.core.money import amount
from hpsearch.report.conclusion import Conclusion, show_conclusions
from hpsearch.report.progress import clock
from hpsearch.report.terminal import say, show_table

_LOGS, _SERVING_FOLDER, _NODES = map(full_key, ("logs", "results_dir", "num_nodes"))
_LONGEST_NAME = 100


@dataclass
class _Run:
    job: SweepJob
    outputs: dict[str, Path]  # the paths that it writes, by the key that sets each
    differences: dict[str, object]  # the swept values that its files' names do not show
    conclusions: list[Conclusion] = field(default_factory=list)


class _Served(NamedTuple):
    cost: float  # of a million output tokens
    swept: str
    conclusion: Conclusion


def run(jobs: Sequence[SweepJob], complain: Callable[[str], None]) -> int:
    """Returns the highest exit code. Bad input in any job stops all before they start; a failure stops no other."""
    machine = detect_machine()
    runs = [_checked(job, machine) for job in jobs]
    _keep_apart(runs)
    codes, start = list[int](), time.monotonic()
    for done, one in enumerate(runs):
        say(f"\n{_label(one.job)}", "bold")
        if done:
            left = (time.monotonic() - start) / done * (len(runs) - done)
            say(f"The sweep has finished {done} of its {len(runs)} jobs, and has about {clock(left)} left.")
        try:
            dispatch.run(one.job.given, one.conclusions.append)
            codes.append(0)
        except HpsearchError as error:
            complain(f"error: {error}")
            codes.append(error.exit_code)
    say(f"\nThe sweep has ended. Jobs that succeeded: {codes.count(0)} of {len(codes)}.", "bold")
    served = _by_cost_of_serving(runs)
    for one, code in zip(runs, codes, strict=True):
        outcome = (
            f"failed with exit code {code}" if code else " and ".join(map(str, dict.fromkeys(one.outputs.values())))
        )
        say(f"  {_label(one.job)} -> {outcome or 'done'}")
        for conclusion in one.conclusions:
            if not (served and conclusion.token_cost):
                say(conclusion.winner)
    if served:
        _show_cheapest(served)
    return max(codes)


def _by_cost_of_serving(runs: Sequence[_Run]) -> list[_Served]:
    """The winners of a sweep that serves the same traffic on several priced cards, the cheapest first."""
    if any(not key.startswith(("hardware", "prices.")) for key in runs[0].job.swept):
        return []
    served = [
        _Served(one.token_cost, _swept(run.job), one) for run in runs for one in run.conclusions if one.token_cost
    ]
    return sorted(served, key=lambda one: one.cost) if served[1:] else []


def _show_cheapest(served: Sequence[_Served]) -> None:
    rows = [(one.swept, one.conclusion.config_name or "", amount(one.cost)) for one in served]
    show_table(["Job", "Its winner", "Cost of 1M output tokens"], rows, left=2)
    best, second, *_ = served
    winner = f"Of the jobs in this table, {best.swept} costs least. {best.conclusion.winner}"
    gain = f"The runner-up, {second.swept}, costs {second.cost / best.cost - 1:.0%} more."
    show_conclusions([replace(best.conclusion, winner=winner, gain=gain)])


def _checked(job: SweepJob, machine: Machine) -> _Run:
    try:
        settings = load_settings(job.given)
        if settings.action in ("predict", "doctor"):
            return _Run(job, {"output": settings.output} if settings.output else {}, job.swept)
        outputs = {_LOGS: build_request(settings, job.given, machine).folder}
    except InputError as error:
        raise InputError(f"{_label(job)}\n{error}") from None
    if folder := settings.search_config.inference_settings.run.results_dir:
        outputs[_SERVING_FOLDER] = folder.expanduser()
    # A folder keeps a ranking for each node count, and their searches share single-GPU profiles.
    is_named = settings.action in ("search", "report")
    return _Run(
        job, outputs, {key: one for key, one in job.swept.items() if not (is_named and full_key(key) == _NODES)}
    )


def _keep_apart(runs: Sequence[_Run]) -> None:
    """Jobs that would replace each other's files get a subfolder each. The same sweep finds it again, and resumes."""
    places = [set(map(os.path.realpath, one.outputs.values())) for one in runs]
    for one, own in zip(runs, places, strict=True):
        sharers = [other.differences for other, theirs in zip(runs, places, strict=True) if own & theirs]
        apart = {key: value for key, value in one.differences.items() if any(its.get(key) != value for its in sharers)}
        if not apart:
            continue
        if "output" in one.outputs:
            fix = "Give each its own, as in 'output=out_${hydra:job.num}.csv'."
            raise InputError(f"output={one.outputs['output']} is not allowed: several jobs would write it. {fix}")
        name = _folder_name(apart)
        one.outputs = {key: path / name for key, path in one.outputs.items()}
        values = {key: value for key, value in one.job.given.values.items() if key.lstrip("~") not in one.outputs}
        values |= {key: literal(str(path)) for key, path in one.outputs.items()}
        one.job = one.job._replace(given=replace(one.job.given, values=values))


def _folder_name(values: dict[str, object]) -> str:
    """Such as hardware-h100_tp-2. It has no character that Slurm or a container's list of mounts would misread."""
    exact = "_".join(f"{key.rpartition('.')[2]}-{shown(key, value).strip('[]')}" for key, value in values.items())
    name = re.sub(r"[^\w.-]+", "-", exact, flags=re.ASCII)[:_LONGEST_NAME].strip(".-")
    return name if name == exact else f"{name}_{hashlib.sha256(repr(values).encode()).hexdigest()[:6]}"


def _label(job: SweepJob) -> str:
    return f"Job {job.given.job_number}: {_swept(job)}".rstrip()


def _swept(job: SweepJob) -> str:
    return " ".join(f"{key}={shown(key, value)}".replace("'", "") for key, value in job.swept.items())
