"""A rank that fails as FAULT says. Every rank first starts a child, and writes down both process ids."""

import os
import signal
import subprocess
import time
from pathlib import Path

from hpsearch.core.protocol import HEARTBEAT_FILE


def main(arguments):
    folder, rank, fault = Path(arguments[0]), int(os.environ["RANK"]), os.environ["FAULT"]
    child = subprocess.Popen(["sleep", "600"])
    print("error: this line is harmless", flush=True)
    (folder / f"pids{rank}").write_text(f"{os.getpid()} {child.pid}")
    while len(list(folder.glob("pids*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    (folder / HEARTBEAT_FILE).touch()  # the limits count from here, however long the start took
    if fault == "none":
        return 0
    if rank == 1 and fault == "exit":
        return 3
    if rank == 1 and fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    while True:
        time.sleep(0.05)
        if fault == "slow":
            (folder / HEARTBEAT_FILE).touch()
