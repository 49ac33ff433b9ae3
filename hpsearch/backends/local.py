"""Runs ranks on this machine, through supervisor processes that end them even if the controller is killed."""

import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from hpsearch.backends.base import Backend
from hpsearch.backends.launch import STOP_FILE, Ending, Launch, Launcher, Watcher, python_path
from hpsearch.backends.rank import ENVIRONMENT

_WATCH_SECONDS = 0.1
_LAUNCH, _ENDING = TypeAdapter(Launch), TypeAdapter(Ending)


class Local(Backend):
    name = "this machine"
    is_remote = False

    @classmethod
    def is_installed(cls) -> bool:
        return True

    def launcher(self, local: Launcher, tell: Callable[[str], None]) -> AbstractContextManager[Launcher]:
        return nullcontext(local)

    def identity(self) -> dict[str, Any]:
        return {}


class LocalLauncher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._supervisors: list[subprocess.Popen[bytes]] = []
        self._idle: dict[bool, list[subprocess.Popen[bytes]]] = {False: [], True: []}  # keyed by share_imports
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes each supervisor's input, which tells it to kill its ranks."""
        with self._lock:
            self._closed = True
        for supervisor in self._supervisors:
            assert supervisor.stdin
            with suppress(BrokenPipeError):
                supervisor.stdin.close()
        for supervisor in self._supervisors:
            supervisor.wait()

    def admit(self, launch: Launch) -> str:
        return "no scheduler is needed, because trials run on this machine"

    def can_rejoin(self, folder: Path) -> bool:
        return False

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        launch.folder.mkdir(parents=True, exist_ok=True)
        (launch.folder / STOP_FILE).unlink(missing_ok=True)
        if launch.script:
            launch = replace(launch, environment=os.environ | launch.environment)
        supervisor = self._take_supervisor(launch.share_imports)
        assert supervisor.stdin and supervisor.stdout
        with suppress(BrokenPipeError):
            supervisor.stdin.write(_LAUNCH.dump_json(launch) + b"\n")
            supervisor.stdin.flush()
        while watcher and not select.select([supervisor.stdout], [], [], _WATCH_SECONDS)[0]:
            if watcher():
                (launch.folder / STOP_FILE).touch()
                break
        reply = supervisor.stdout.readline()
        if not reply:
            return Ending("failed", exit_code=supervisor.wait())
        with self._lock:
            self._idle[launch.share_imports].append(supervisor)
        return _ENDING.validate_json(reply)

    def _take_supervisor(self, imports: bool) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the launcher is closed")
            if self._idle[imports]:
                return self._idle[imports].pop()
            supervisor = subprocess.Popen(
                [sys.executable, "-m", "hpsearch.backends.supervisor"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **ENVIRONMENT, **python_path()},
                start_new_session=True,  # so that only the controller receives Ctrl-C
            )
            self._supervisors.append(supervisor)
            return supervisor
