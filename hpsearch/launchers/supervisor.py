"""The process that forks, watches and ends local ranks. It reads a Launch a line, and answers each with an Ending."""

import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from pydantic import TypeAdapter

from hpsearch.core.protocol import HEARTBEAT_FILE, RENDEZVOUS_VARIABLE, log_file
from hpsearch.launchers.launch import Ending, Launch

_POLL_SECONDS = 0.02
_LAST_WORDS_SECONDS = 1.0  # after one rank fails, the others get this long to report why they did
_STORE_FILE = "rendezvous"
_PR_SET_PDEATHSIG = 1


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    for line in sys.stdin.buffer:
        launch = TypeAdapter(Launch).validate_json(line)
        ending = _run(launch)
        with suppress(BrokenPipeError):
            replies.write(TypeAdapter(Ending).dump_json(ending) + b"\n")


def _run(launch: Launch) -> Ending:
    start = time.monotonic()
    scratch = [launch.folder / _STORE_FILE, launch.folder / HEARTBEAT_FILE]
    _remove(scratch)
    _write_output_to(log_file(launch.folder, 0))
    if launch.share_imports:
        with suppress(Exception):  # the ranks will fail the same way, and log it
            importlib.import_module(launch.module)
        gc.freeze()  # or each rank's collector would walk, and so copy, all that was imported, in mid-step
    ranks: dict[int, int] = {}
    try:
        for rank in range(launch.ranks):
            ranks[_fork(launch, rank)] = rank
        return replace(_watch(launch, ranks), seconds=time.monotonic() - start)
    finally:
        for pid in ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # the rank and all that it started
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
        _remove(scratch)


def _watch(launch: Launch, ranks: dict[int, int]) -> Ending:
    running, kills_before = dict(ranks), _host_oom_kills()
    start = last_progress = time.monotonic()
    last_beat, failure, give_up_at = 0, None, float("inf")
    while running and time.monotonic() < give_up_at:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            raise SystemExit  # the controller is gone, or wants us to be
        now = time.monotonic()
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                rank, code = running.pop(pid), os.waitstatus_to_exitcode(status)
                if code == -signal.SIGKILL and _host_oom_kills() > kills_before:
                    return Ending("host_oom", rank, code)
                # A rank that was killed is the cause; those that exit with an error may only have lost it.
                if code != 0 and (failure is None or code < 0 < failure.exit_code):
                    failure, give_up_at = Ending("failed", rank, code), min(give_up_at, now + _LAST_WORDS_SECONDS)
        with suppress(FileNotFoundError):
            if (beat := (launch.folder / HEARTBEAT_FILE).stat().st_mtime_ns) != last_beat:
                last_beat, last_progress = beat, now
        if running and not failure:
            if now - start > launch.max_seconds:
                return Ending("timeout")
            if now - last_progress > launch.stall_seconds:
                return Ending("stalled")
    return failure or Ending("finished")


def _fork(launch: Launch, rank: int) -> int:
    pid = os.fork()
    if pid == 0:
        _become_rank(launch, rank)
    with suppress(OSError):
        os.setpgid(pid, pid)  # on both sides of the fork, so that neither has to win a race
    return pid


def _become_rank(launch: Launch, rank: int) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _write_output_to(log_file(launch.folder, rank))
        # Ranks meet through a file and talk over loopback, so no port can clash or be reached from outside.
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(launch.environment, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(launch.ranks))
        os.chdir(launch.folder)
        # Through the working directory where there is /proc: torch would misread a "?" or "#" in the folder's name.
        here = Path("/proc/self/cwd") if sys.platform == "linux" else launch.folder
        os.environ[RENDEZVOUS_VARIABLE] = f"file://{here / _STORE_FILE}"
        code = importlib.import_module(launch.module).main([str(launch.folder)])
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)  # no clean-up: closing a process group can wait for ever on a dead peer


def _write_output_to(path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _host_oom_kills() -> int:
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _remove(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
