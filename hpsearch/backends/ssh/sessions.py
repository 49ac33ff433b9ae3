"""Runs a launch as one ssh session on each host. A host kills its ranks when it stops hearing from the controller."""

import json
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Self

from hpsearch.backends.launch import Ending, Launch, Watcher
from hpsearch.backends.relay.mirror import Mirror
from hpsearch.backends.relay.order import NODE_PROGRAM, order_of
from hpsearch.backends.ssh import client
from hpsearch.backends.ssh.client import Survey
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import SchedulerError
from hpsearch.core.units import counted

SILENCE_SECONDS = 30  # a host that hears nothing for this long treats the connection as dead
_PING_SECONDS, _WATCH_SECONDS, _PARTING_SECONDS, _STARTING_SECONDS = 1, 0.1, 20, 120
_BOOTSTRAP = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"


class _Session:
    def __init__(self, ssh: "subprocess.Popen[bytes]", order: Mapping[str, object], node: int, mirror: Mirror) -> None:
        assert ssh.stdout and ssh.stderr
        self.ssh, self._errors, self._over = ssh, list[bytes](), threading.Event()
        self.opened_at = time.monotonic()
        self._readers = [
            threading.Thread(target=mirror.read, args=(node, ssh.stdout), daemon=True),
            threading.Thread(target=self._errors.extend, args=(ssh.stderr,), daemon=True),
        ]
        for thread in (*self._readers, threading.Thread(target=self._send, args=(order,), daemon=True)):
            thread.start()

    @property
    def is_closed(self) -> bool:
        return not self._readers[0].is_alive()

    @property
    def complaint(self) -> str:
        self._readers[1].join(1)
        return client.complaint(b"".join(self._errors[-20:]).decode(errors="replace"))

    def hang_up(self) -> None:
        self._over.set()

    def wait(self, until: float) -> None:
        self._readers[0].join(max(until - time.monotonic(), 0))
        with suppress(subprocess.TimeoutExpired):
            self.ssh.wait(1)
        self.ssh.kill()
        self.ssh.wait()

    def _send(self, order: Mapping[str, object]) -> None:
        """Sends the order and then keep-alives. The order's secrets thus appear in no file and no command line."""
        assert self.ssh.stdin
        with suppress(OSError), self.ssh.stdin as line:
            line.write(f"{json.dumps(NODE_PROGRAM.read_text())}\n{json.dumps(order)}\n".encode())
            line.flush()
            while not self._over.wait(_PING_SECONDS):
                line.write(b"\n")
                line.flush()


def _require_starting(sessions: Mapping[str, _Session], mirror: Mirror) -> None:
    """Raises SchedulerError if a session has closed, or has taken too long, before it started its processes."""
    for node, (host, session) in enumerate(sessions.items()):
        is_over = session.is_closed or time.monotonic() - session.opened_at > _STARTING_SECONDS
        if is_over and node not in mirror.started:
            why = session.complaint or mirror.other_output.get(node) or "it did not answer"
            raise SchedulerError(f"Cannot start a trial on the host {host}: {why}. Finished trials are kept.")


class SessionLauncher:
    def __init__(
        self, cluster: Cluster, hosts: Mapping[str, Survey], arguments: Sequence[str], workdir: str | None, address: str
    ) -> None:
        self._cluster, self._hosts, self._arguments, self._workdir, self._address = (
            cluster,
            hosts,
            arguments,
            workdir,
            address,
        )
        self._closing, self._busy = threading.Event(), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        with self._busy:
            pass

    def admit(self, launch: Launch) -> str:
        return f"ssh reaches {counted(len(self._hosts), 'host')}, and a trial uses the first {launch.nodes}"

    def can_rejoin(self, folder: Path) -> bool:
        return False

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        """Launches run one at a time, because each of them uses the first host."""
        launch.folder.mkdir(parents=True, exist_ok=True)
        order = order_of(launch, self._cluster, self._workdir, self._address)
        order |= {"secrets": self._cluster.secrets, "silence_seconds": SILENCE_SECONDS}
        mirror, sessions = Mirror(launch), dict[str, _Session]()
        with self._busy:
            try:
                for node, host in enumerate(list(self._hosts)[: launch.nodes]):
                    while node - len(mirror.started) >= client.LOGINS_AT_ONCE and not self._closing.wait(
                        _WATCH_SECONDS
                    ):
                        _require_starting(sessions, mirror)
                    script = f"exec {quote(self._hosts[host].python)} -I -c {quote(_BOOTSTRAP)}"
                    sessions[host] = _Session(
                        client.start(host, self._arguments, script), order | {"node": node}, node, mirror
                    )
                return replace(self._follow(sessions, mirror, watcher), seconds=mirror.seconds)
            finally:
                for session in sessions.values():
                    session.hang_up()
                until = time.monotonic() + _PARTING_SECONDS
                for session in sessions.values():
                    session.wait(until)

    def _follow(self, sessions: Mapping[str, _Session], mirror: Mirror, watcher: Watcher | None) -> Ending:
        while not self._closing.wait(_WATCH_SECONDS):
            _require_starting(sessions, mirror)
            for node, (host, session) in enumerate(sessions.items()):
                if node not in mirror.started or not session.is_closed or mirror.has_ended(node):
                    continue
                if node not in mirror.done:
                    return Ending("lost", detail=f"the connection to {host} was lost")
                return mirror.ending(None) or Ending("lost", detail=f"something else stopped its ranks on {host}")
            if ending := mirror.ending(watcher):
                return ending
        raise RuntimeError("the launcher is closed")
