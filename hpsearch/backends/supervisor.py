"""The process that forks, watches and ends local ranks. It answers each Launch on its input with an Ending."""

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
from unittest.mock import patch

import psutil
from pydantic import TypeAdapter

from hpsearch.backends.launch import STOP_FILE, Ending, Launch
from hpsearch.backends.rank import run_rank
from hpsearch.backends.watchdog import Watchdog
from hpsearch.core.protocol import HEARTBEAT_FILE, RENDEZVOUS_VARIABLE, log_file

_POLL_SECONDS = 0.02
_LAST_WORDS_SECONDS = 1.0  # after one rank fails, the others get this long to report why they did
_GRACE_SECONDS = 5  # for a script to end what it started on other nodes
_STORE_FILE = "rendezvous"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)  # torchrun's ranks leave its process group, and can outlive it
    for line in sys.stdin.buffer:
        launch = TypeAdapter(Launch).validate_json(line)
        ending = _run(launch)
        with suppress(BrokenPipeError):
            replies.write(TypeAdapter(Ending).dump_json(ending) + b"\n")


def _run(launch: Launch) -> Ending:
    start = time.monotonic()
    scratch = [launch.folder / name for name in (_STORE_FILE, HEARTBEAT_FILE, STOP_FILE)]
    _remove(scratch[:2])
    _write_output_to(log_file(launch.folder, 0))
    if launch.share_imports:
        # If this fails, the ranks will fail the same way, and log it.
        with suppress(Exception), patch.dict(os.environ, launch.environment):
            for module in (launch.module, *launch.later_imports):
                importlib.import_module(module)
        gc.freeze()  # otherwise each rank's garbage collector would touch, and so copy, every import in mid-step
    ranks: dict[int, int] = {}
    try:
        for rank in range(launch.processes):
            ranks[_fork(launch, rank)] = rank
        return replace(_watch(launch, ranks), seconds=time.monotonic() - start)
    finally:
        _end(list(ranks), politely=launch.script is not None)
        _remove(scratch)


def _watch(launch: Launch, ranks: dict[int, int]) -> Ending:
    running, kills_before, watchdog = dict(ranks), _host_oom_kills(), Watchdog(launch)
    failure, give_up_at = None, float("inf")
    while running and time.monotonic() < give_up_at:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            raise SystemExit  # the controller has died, or has closed the launcher
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                rank, code = running.pop(pid), os.waitstatus_to_exitcode(status)
                # When one of a script's ranks is killed, the script itself may exit with any code.
                if (code == -signal.SIGKILL or (code and launch.script)) and _host_oom_kills() > kills_before:
                    return Ending("host_oom", rank, code)
                # A killed rank is taken to be the cause, since the others may have failed only because they lost it.
                if code != 0 and (failure is None or code < 0 < failure.exit_code):
                    failure = Ending("failed", rank, code)
                    give_up_at = min(give_up_at, time.monotonic() + _LAST_WORDS_SECONDS)
        if running and not failure:
            if (launch.folder / STOP_FILE).exists():
                return Ending("stopped")
            if verdict := watchdog.verdict():
                return verdict
    return failure or Ending("finished")


def _end(groups: list[int], politely: bool) -> None:
    """Kills the ranks and all of their descendants."""
    me = psutil.Process()
    if politely:
        _signal(groups, signal.SIGTERM)
        psutil.wait_procs([child for child in me.children() if child.pid in groups], _GRACE_SECONDS)
    _signal(groups, signal.SIGKILL)
    while family := me.children(recursive=True):
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()


def _signal(groups: list[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def _fork(launch: Launch, rank: int) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            _write_output_to(log_file(launch.folder, rank))
            _become_script(launch) if launch.script else _become_rank(launch, rank)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    with suppress(OSError):
        os.setpgid(pid, pid)  # on both sides of the fork, so that neither has to win a race
    return pid


def _become_script(launch: Launch) -> NoReturn:
    """The script gets only the launch's environment, because this process's is tuned for the built-in engine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a script would inherit that
    os.execvpe("bash", ["bash", str(launch.script)], launch.environment | rendezvous)


def _become_rank(launch: Launch, rank: int) -> NoReturn:
    # Ranks meet through a file and talk over loopback, so no port can clash or be reached from outside.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(launch.environment, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(launch.ranks))
    os.chdir(launch.folder)
    # Through the working directory where there is /proc: torch would misread a "?" or "#" in the folder's name.
    here = Path("/proc/self/cwd") if sys.platform == "linux" else launch.folder
    os.environ[RENDEZVOUS_VARIABLE] = f"file://{here / _STORE_FILE}"
    run_rank(launch.module, str(launch.folder))


def _set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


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
