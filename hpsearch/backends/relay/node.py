"""Runs one node's part of a launch, and sends its files and exit codes back as messages on the standard output.

It is sent to nodes that share no file system with hpsearch, so it needs only Python 3.8 and its standard library.
`python node.py ORDER.json` runs until the order's time limit. Without a file, it reads the order from the standard
input, and kills its processes as soon as that input closes or falls silent.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = "hpsearch> "  # tells our messages from what a login script prints
STARTED_FILE = "started"  # is created once cluster.workdir and cluster.setup have succeeded
_POLL_SECONDS, _GRACE_SECONDS = 0.05, 5
_CHUNK, _LARGEST_FILE = 2**18, 2**28
_PR_SET_CHILD_SUBREAPER = 36


class Node:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order, self.rank = (
            order,
            int(os.environ.get("JOB_COMPLETION_INDEX", 0) if order["node"] is None else order["node"]),
        )
        self.folder = Path(tempfile.mkdtemp(prefix="hpsearch-"))
        self.is_ending = False  # a signal handler sets it, and could deadlock on the lock of a threading.Event
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.sent: dict[str, Any] = {}  # by file name: the bytes sent of a log, or the version sent of another file
        self.started_at: float | None = None

    def run(self) -> None:
        self.unpack()
        if self.order["meets"]:
            self.rendezvous()
        kills = _oom_kills()
        deadline = time.monotonic() + self.order["max_seconds"]
        if not self.is_ending:
            self.start()
            self.started_at = time.monotonic()
            self.send()
        while self.running and self.goes_on_after(_POLL_SECONDS) and time.monotonic() < deadline:
            codes = {number: process.poll() for number, process in list(self.running.items())}
            self.relay()
            for number, code in codes.items():
                if code is not None:
                    del self.running[number]
                    is_set_up = (self.folder / STARTED_FILE).exists()
                    self.send(process=number, code=code, oom=_oom_kills() > kills, set_up=is_set_up)
        if self.running and not self.is_ending:
            self.send(timeout=True)

    def stop(self, *_: object) -> None:
        self.is_ending = True

    def goes_on_after(self, seconds: float) -> bool:
        time.sleep(seconds)
        return not self.is_ending

    def send(self, **message: object) -> None:
        if self.started_at is not None:
            message["seconds"] = time.monotonic() - self.started_at
        print(f"\n{MARK}{json.dumps(message)}", flush=True)

    def unpack(self) -> None:
        """Writes the launch's files, with this node's folder in place of the controller's wherever they name it."""
        for name, text in self.order["files"].items():
            for spelling in self.order["folder"]:
                text = text.replace(spelling, str(self.folder))
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(text.encode("utf-8", "surrogateescape"))
        if self.order["package"]:
            (archive := self.folder / "package.zip").write_bytes(base64.b64decode(self.order["package"]))
            shutil.unpack_archive(str(archive), str(self.folder / "package"))
        self.sent = {path.name: _version(path) for path in self.folder.iterdir()}

    def rendezvous(self) -> None:
        """Waits until every node is up, so that no rank times out while another node is still pulling its image."""
        address, others = (self.order["address"], self.order["port"] + 1), self.order["nodes"] - 1
        if self.rank == 0:
            has_ipv6 = socket.has_dualstack_ipv6()  # some clusters give their pods no IPv4 address
            family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
            with socket.create_server(("", address[1]), family=family, dualstack_ipv6=has_ipv6) as server:
                met: list[socket.socket] = []
                while len(met) < others and not self.is_ending:
                    met += [server.accept()[0] for _ in select.select([server], [], [], _POLL_SECONDS)[0]]
            for peer in met:
                peer.close()
            return
        while self.goes_on_after(0.2):
            with suppress(OSError), socket.create_connection(address, 5) as first:
                while not (self.is_ending or select.select([first], [], [], _POLL_SECONDS)[0]):
                    pass
                return

    def start(self) -> None:
        order, each = self.order, self.order["processes"] // self.order["nodes"]
        shared = {**os.environ, **order["secrets"], "MASTER_ADDR": order["address"], "MASTER_PORT": str(order["port"])}
        for local in range(each):
            number = self.rank * each + local
            own = {"NODE_RANK": str(self.rank), "HPSEARCH_PROCESS": str(number), "HPSEARCH_LOCAL_PROCESS": str(local)}
            with (self.folder / f"rank{number}.log").open("wb") as log:
                self.running[number] = subprocess.Popen(
                    ["bash", str(self.folder / "task.sh")],
                    env={**shared, **own},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def relay(self, is_last: bool = False) -> None:
        """Sends what has changed, oldest first, so that a file which marks the end arrives after the results."""
        versions = {path: _version(path) for path in self.folder.iterdir() if path.is_file() and path.name[0] != "."}
        for path, version in sorted(versions.items(), key=lambda pair: pair[1]):
            with suppress(FileNotFoundError), path.open("rb") as file:
                if path.suffix == ".log":
                    at = self.sent.get(path.name, 0)
                    file.seek(max(at, version[1] - 16 * _CHUNK) if is_last else at)
                    while file.tell() < version[1] and (is_last or not self.is_ending):
                        self.send(log=path.name, at=file.tell(), text=_text(file.read(_CHUNK)))
                    self.sent[path.name] = file.tell()
                elif self.sent.get(path.name) != version and version[1] < _LARGEST_FILE:
                    self.sent[path.name] = version
                    self.send(file=path.name, text=_text(file.read()))

    def end(self) -> None:
        """Kills every descendant, including orphans. A script first gets time to stop what it started elsewhere."""
        polite = [process for process in list(self.running.values()) if self.order["is_script"]]
        for process in polite:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGTERM)
        until = time.monotonic() + _GRACE_SECONDS
        while any(process.poll() is None for process in polite) and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)
        while children := _children():
            for child in children:
                with suppress(OSError):
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)

    def listen(self) -> None:
        """Ends the launch once the controller is gone, even if the main thread is stuck on the dead connection."""
        while select.select([0], [], [], self.order["silence_seconds"])[0] and os.read(0, 4096):
            pass
        self.stop()
        time.sleep(3 * _GRACE_SECONDS)
        self.end()
        shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(1)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    node = Node(json.loads(Path(sys.argv[1]).read_text() if sys.argv[1:] else sys.stdin.buffer.readline()))
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, node.stop)
    if not sys.argv[1:]:
        threading.Thread(target=node.listen, daemon=True).start()
    try:
        node.run()
    finally:
        node.end()
        with suppress(OSError):
            node.relay(is_last=True)
            node.send(done=True)
        shutil.rmtree(node.folder, ignore_errors=True)


def _text(content: bytes) -> str:
    return content.decode("utf-8", "surrogateescape")


def _version(path: Path) -> tuple[int, int]:
    try:
        return (status := path.stat()).st_mtime_ns, status.st_size
    except FileNotFoundError:
        return 0, 0


def _children() -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(status.parent.name))
    return found


def _oom_kills() -> int:
    """Counts the OOM killer's kills in this container or, where cgroups do not show them, on the whole host."""
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError, KeyError):
            return int(dict(line.split() for line in Path(counters).read_text().splitlines())["oom_kill"])
    return 0


if __name__ == "__main__":
    main()
