"""What every engine does around a launch: set its time limit, prepare its folder, and retry transient failures."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from hpsearch.backends.launch import Ending, Launch, Launcher
from hpsearch.core.cluster import Cluster
from hpsearch.core.estimate import Estimate
from hpsearch.core.extra_knobs import ExtraKnob, values_in, variables_of
from hpsearch.core.failures import Cause, cause_in
from hpsearch.core.files import write_atomically, writing
from hpsearch.core.protocol import as_json
from hpsearch.core.request import TrialSettings
from hpsearch.core.secrets import mask_in_file, secret_values
from hpsearch.core.timing import Budget
from hpsearch.core.trial import Fault, Order, Outcome, Status
from hpsearch.trainers.outcomes import UNSETTLED

ORDER_FILE = "order.json"
USUAL_STALL_SECONDS = 300
_FEWEST_MINUTES = 20
_STEPS_IN_AUTO_LIMIT = 15
_TIMING_SHARE = 0.7  # the share of a trial's time limit that is for timing; the rest is for start-up
_IMAGE_PULL_SECONDS = 1200
_PROBE_BYTES = 2**16


class Engine(Protocol):
    def run(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome: ...


class Observer(Protocol):
    """Follows one attempt through the files that it writes."""

    def has_seen_enough(self) -> bool: ...

    def outcome(self, ending: Ending) -> Outcome: ...


def time_limit(estimate: Estimate | None, settings: TrialSettings) -> float:
    if settings.max_minutes is not None:
        return settings.max_minutes * 60
    return max(_FEWEST_MINUTES * 60, _STEPS_IN_AUTO_LIMIT * estimate.step_time if estimate else 0)


def budget_of(order: Order, estimate: Estimate | None, settings: TrialSettings) -> Budget:
    seconds = time_limit(estimate, settings) * _TIMING_SHARE
    min_steps = settings.max_steps if order.is_long else min(order.min_steps, settings.max_steps)
    return Budget(settings.max_steps, seconds, settings.tolerance, order.prune_above, min_steps)


@dataclass(frozen=True)
class Attempts:
    launcher: Launcher
    cluster: Cluster
    extra_knobs: tuple[ExtraKnob, ...] = ()

    def run(self, order: Order, launch: Launch, files: Mapping[str, str], observe: Callable[[], Observer]) -> Outcome:
        cluster, folder = self.cluster, launch.folder
        extras = variables_of(values_in(self.extra_knobs, order.layout))
        launch = replace(
            launch,
            environment=cluster.environment | cluster.secrets | launch.environment | extras,
            startup_seconds=_IMAGE_PULL_SECONDS if cluster.container else 0,
        )
        seconds, has_been_unsettled = 0.0, False
        for number in range(cluster.retries + 1):
            if not self.launcher.can_rejoin(folder):
                _clear_folder(folder, number)
                for name, text in {**files, ORDER_FILE: as_json(order)}.items():
                    write_atomically(folder / name, text)
            observer = observe()
            try:
                ending = self.launcher.run(launch, observer.has_seen_enough)
            finally:
                self._mask_secrets(folder)
            outcome, seconds = observer.outcome(ending), seconds + ending.seconds
            if outcome.status is not Status.OK:
                _require_disk_space(folder)
            if transient := _transient_failure(ending, outcome):
                fault = None if number else Fault.CLUSTER  # tells the search not to retry what was already retried here
                outcome = Outcome(
                    Status.ERROR, f"gave up after attempt {number + 1}, in which {transient}", fault=fault
                )
            elif outcome.message.startswith(UNSETTLED) and not has_been_unsettled:
                has_been_unsettled = True  # a fading disturbance looks just like warm-up, so retry once
            else:
                break
        return replace(outcome, wall_seconds=seconds, devices=launch.ranks, attempts=number + 1)

    def _mask_secrets(self, folder: Path) -> None:
        """Removes secrets from the trial's logs, since some trainers print their whole environment."""
        secrets = secret_values(self.cluster.secrets)
        for path in (*folder.rglob("*.log"), *folder.glob("rank*.json")):
            mask_in_file(path, secrets)


def _require_disk_space(folder: Path) -> None:
    """Raises if the disk is full. That would fail any trial, so it ends the search and no layout is blamed."""
    with writing(folder):
        write_atomically(probe := folder / ".probe", " " * _PROBE_BYTES)
        probe.unlink()


def _transient_failure(ending: Ending, outcome: Outcome) -> str | None:
    if ending.reason == "lost":
        return ending.detail
    cause = cause_in(outcome.message) if outcome.fault is Fault.CLUSTER else None  # the message quotes the first cause
    if cause is Cause.NETWORK and outcome.status is Status.ERROR:
        return f"the network failed: {outcome.message}"
    return "its port was in use" if cause is Cause.PORT else None


def _clear_folder(folder: Path, attempt: int) -> None:
    """Deletes or moves aside an earlier attempt's files, so that they are not mistaken for this attempt's."""
    if attempt == 0:
        shutil.rmtree(folder, ignore_errors=True)
        return
    kept = folder / f"attempt{len(list(folder.glob('attempt*'))) + 1}"
    earlier = [path for path in folder.iterdir() if not path.name.startswith("attempt")]
    kept.mkdir()
    for path in earlier:
        path.rename(kept / path.name)
