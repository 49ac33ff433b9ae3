"""Copies the files that the nodes send into the launch's folder, and works out how the launch has ended."""

import json
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpsearch.backends.launch import Ending, Launch, Watcher
from hpsearch.backends.relay.node import MARK
from hpsearch.backends.watchdog import Watchdog
from hpsearch.core.errors import SchedulerError
from hpsearch.core.files import tail, write_atomically, writing
from hpsearch.core.protocol import log_file

_LAST_WORDS_SECONDS = 1.0  # after one process fails, the others get this long to report why they did


class Mirror:
    """A node's messages can safely be read twice, as happens when a restarted controller reads a pod's log again."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._lock = launch, threading.Lock()
        self.started, self.done = set[int](), set[int]()  # nodes
        self.other_output: dict[int, str] = {}  # by node, its last line that was not a message from node.py
        self._set_up = set[int]()  # the nodes on which cluster.workdir and cluster.setup have succeeded
        self._exits: dict[int, tuple[int, bool]] = {}  # in order of exit: each process's code, and whether RAM ran out
        self._reported_seconds = 0.0
        self._failed_at: float | None = None
        self._watchdog: Watchdog | None = None
        self._began, self._timed_out = time.monotonic(), False
        self._error: OSError | None = None

    @property
    def seconds(self) -> float:
        """How long the launch has run. The nodes' own count includes the time before this controller rejoined it."""
        return max(time.monotonic() - self._began if self._watchdog else 0, self._reported_seconds)

    def read(self, node: int, lines: Iterable[bytes]) -> None:
        for line in (raw.decode(errors="replace").strip() for raw in lines):
            if not line.startswith(MARK):
                self.other_output[node] = line or self.other_output.get(node, "")
                continue
            try:
                with suppress(ValueError), self._lock:  # a dropped connection cuts its last line
                    self._take(node, json.loads(line.removeprefix(MARK)))
            except OSError as error:
                self._error = error

    def has_ended(self, node: int) -> bool:
        """Returns whether all of the node's processes have exited without being told to."""
        return all(process in self._exits for process in self._processes_of(node))

    def ending(self, watcher: Watcher | None) -> Ending | None:
        """Returns None while the launch is still running."""
        if self._error:
            raise self._error
        launch = self._launch
        with self._lock:
            exits = dict(self._exits)
        if not self._watchdog and len(self.started) == launch.nodes:
            self._watchdog, self._began = Watchdog(launch), time.monotonic()
        is_over = len(exits) == launch.processes
        if failures := {process: ending for process, ending in exits.items() if ending[0]}:
            self._failed_at = self._failed_at or time.monotonic()
            return (
                self._failure(failures) if is_over or time.monotonic() - self._failed_at > _LAST_WORDS_SECONDS else None
            )
        if is_over or self._timed_out:
            return Ending("finished" if is_over else "timeout")
        if self._watchdog and watcher and watcher():
            return Ending("stopped")
        return self._watchdog.verdict() if self._watchdog else None

    def _processes_of(self, node: int) -> range:
        each = self._launch.processes // self._launch.nodes
        return range(node * each, (node + 1) * each)

    def _failure(self, failures: dict[int, tuple[int, bool]]) -> Ending:
        """A killed process is taken to be the cause, since the others may have failed only because they lost it."""
        for node in sorted(self.started - self._set_up):
            if failed := failures.keys() & self._processes_of(node):
                output = " ".join(tail(log_file(self._launch.folder, min(failed))).split())[-500:]
                raise SchedulerError(
                    f"A trial could not start, because cluster.workdir or cluster.setup failed on node {node}: {output}"
                )
        process = min(failures, key=lambda process: failures[process][0] > 0)
        code, saw_oom_kill = failures[process]
        is_oom = saw_oom_kill and (code == -signal.SIGKILL or self._launch.script)
        return Ending("host_oom" if is_oom else "failed", process, code)

    def _take(self, node: int, message: dict[str, object]) -> None:
        # Every message of a running node has its time, because a pod's first lines are lost when its log is rotated.
        if isinstance(seconds := message.get("seconds"), float):
            self.started.add(node)
            self._reported_seconds = max(self._reported_seconds, seconds)
        match message:
            case {"log": str(name), "at": int(at), "text": str(text)}:
                with writing(path := self._launch.folder / Path(name).name):
                    path.touch()
                    with path.open("r+b") as log:
                        log.seek(at)
                        log.write(text.encode("utf-8", "surrogateescape"))
            case {"file": str(name), "text": str(text)}:
                write_atomically(self._launch.folder / Path(name).name, text)
            case {"process": int(process), "code": int(code), "oom": bool(saw_oom_kill), "set_up": bool(is_set_up)}:
                self._exits.setdefault(process, (code, saw_oom_kill))
                if is_set_up:
                    self._set_up.add(node)
            case {"timeout": True}:
                self._timed_out = True
            case {"done": True}:
                self.done.add(node)
