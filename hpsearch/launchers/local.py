"""Runs ranks on this machine, through supervisor processes that end them even if the controller is killed."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from hpsearch.launchers.launch import Ending, Launch

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # a thread pool would not survive the fork, and ranks would fight over cores
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether there is a GPU must not start CUDA before the fork
    # As on a GPU, freed tensors stay with the allocator. Page faults would add a tenth to a CPU step, unevenly.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "HF_HUB_OFFLINE": "1",
    "PYTHONSAFEPATH": "1",  # a user's own torch.py or hpsearch/ in the working directory is not ours
}
_LAUNCH, _ENDING = TypeAdapter(Launch), TypeAdapter(Ending)


class LocalLauncher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._supervisors: list[subprocess.Popen[bytes]] = []
        self._idle: dict[bool, list[subprocess.Popen[bytes]]] = {False: [], True: []}  # by whether they import
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Ends every rank. A supervisor takes the end of its input as the order to do so."""
        with self._lock:
            self._closed = True
        for supervisor in self._supervisors:
            assert supervisor.stdin
            with suppress(BrokenPipeError):
                supervisor.stdin.close()
        for supervisor in self._supervisors:
            supervisor.wait()

    def run(self, launch: Launch) -> Ending:
        launch.folder.mkdir(parents=True, exist_ok=True)
        supervisor = self._take_supervisor(launch.share_imports)
        assert supervisor.stdin and supervisor.stdout
        with suppress(BrokenPipeError):
            supervisor.stdin.write(_LAUNCH.dump_json(launch) + b"\n")
            supervisor.stdin.flush()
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
            # The ranks must run this very copy of hpsearch, installed or not.
            paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
            supervisor = subprocess.Popen(
                [sys.executable, "-m", "hpsearch.launchers.supervisor"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,  # Ctrl-C is the controller's to handle
            )
            self._supervisors.append(supervisor)
            return supervisor
