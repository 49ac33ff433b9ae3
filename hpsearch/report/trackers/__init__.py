"""Sends trials to Weights & Biases and MLflow. Each client has a process of its own, so none can hold up a search."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from hpsearch.backends.launch import python_path
from hpsearch.core.files import tail
from hpsearch.core.layout import Layout
from hpsearch.core.request import Tracker
from hpsearch.core.secrets import mask_in_file, secret_values
from hpsearch.core.trial import Trial
from hpsearch.core.units import GIB
from hpsearch.report.csvfile import read_rows
from hpsearch.report.terminal import say

PARTING_SECONDS = 30  # how long a search waits at its end for the clients to send what is left


class Trackers:
    def __init__(
        self, trackers: Sequence[Tracker], root: Path, about: Mapping[str, str], name: Callable[[Layout], str]
    ) -> None:
        self._trackers, self._folder, self._about, self._name = trackers, root.absolute() / "trackers", about, name
        self._clients: list[_Client] = []

    def __enter__(self) -> Self:
        self._clients = [_Client(tracker, self._folder, self._about) for tracker in self._trackers]
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        until = time.monotonic() + (1 if kind is KeyboardInterrupt else PARTING_SECONDS)
        for client in self._clients:
            client.send(None)
        for client in self._clients:
            client.finish(until)

    def add_trial(self, number: int, trial: Trial) -> None:
        outcome = trial.outcome
        readings = {
            "step_time_s": outcome.step_time,
            "peak_memory_gib": outcome.device_bytes and outcome.device_bytes / GIB,
            "peak_allocated_gib": outcome.allocated_bytes and outcome.allocated_bytes / GIB,
            **{f"gpu_{name}": value for name, value in (asdict(outcome.gpu) if outcome.gpu else {}).items()},
        }
        self._send(
            {
                "number": number,
                "name": self._name(trial.layout),
                "status": outcome.status,
                "layout": {knob: value for knob, value in asdict(trial.layout).items() if not isinstance(value, tuple)}
                | dict(trial.layout.extras),
                "step_times": outcome.step_times,
                "readings": {name: value for name, value in readings.items() if isinstance(value, int | float)},
            }
        )

    def add_ranking(self, summary: Path) -> None:
        rows = read_rows(summary)
        self._send({"table": [list(rows[0]), *(list(row.values()) for row in rows)], "path": str(summary.absolute())})

    def _send(self, event: Mapping[str, Any]) -> None:
        for client in self._clients:
            client.send(event)


class _Client:
    def __init__(self, tracker: Tracker, folder: Path, about: Mapping[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._tracker, self._log = tracker, folder / f"{tracker.name}.log"
        self._events: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__name__}.{tracker.name}"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | tracker.environment | python_path(),
                start_new_session=True,
            )
        threading.Thread(target=self._feed, daemon=True).start()
        self.send({"project": tracker.project, "folder": str(folder), "about": about})

    def send(self, event: Mapping[str, Any] | None) -> None:
        self._events.put(event)

    def finish(self, until: float) -> None:
        try:
            problem = self._process.wait(max(until - time.monotonic(), 0)) and "failed"
        except subprocess.TimeoutExpired:
            problem = "did not answer in time"
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, 9)
        self._process.wait()
        mask_in_file(self._log, secret_values(self._tracker.environment))
        if problem:
            words = tail(self._log, 300).strip().rpartition("\n")[2]
            lack = f"{self._tracker.name} {problem}, so it may lack some trials. The results on disk are complete."
            say(f"{lack} See {self._log}: {words}")

    def _feed(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while (event := self._events.get()) is not None:
                pipe.write(json.dumps(event).encode() + b"\n")
                pipe.flush()
