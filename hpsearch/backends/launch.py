"""Describes a program for a launcher to run, and how that program ended."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from hpsearch.core.errors import SchedulerError

PACKAGE_ROOT = Path(__file__).parents[2]  # ranks must run this very copy of hpsearch, installed or not
COMMAND_NOT_FOUND = 127  # the shell's exit code
STOP_FILE = "stop"  # tells whatever supervises a launch that its watcher has seen enough


def python_path() -> dict[str, str]:
    """Returns the environment that lets a Python subprocess import this copy of hpsearch."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGE_ROOT), os.environ.get("PYTHONPATH")]))}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A program to run, which is either a module or a script. Each process's output goes to its own log in the folder.

    A Python `module` has its `main([folder])` called in every rank, with RANK, LOCAL_RANK and WORLD_SIZE set.
    A bash `script` runs once on each node, with NODE_RANK, MASTER_ADDR and MASTER_PORT set, and starts the ranks.
    """

    module: str = ""
    script: Path | None = None
    folder: Path
    ranks: int
    nodes: int = 1
    on_gpus: bool = False
    max_seconds: float
    stall_seconds: float  # the longest that the heartbeat file may go untouched
    startup_seconds: float = 0  # is added to both limits until the heartbeat file is first touched
    wait_seconds: float | None = None  # the longest wait for a queue or an image pull, or None for no limit
    # Imports the module once and forks the ranks from it. That fails if the import starts CUDA.
    share_imports: bool = False
    later_imports: tuple[str, ...] = ()  # modules that `module` imports lazily, which are also imported before the fork
    environment: dict[str, str] = field(default_factory=dict)
    needs: tuple[Path, ...] = ()  # folders that a container must be able to see

    @property
    def label(self) -> str:
        """What a queue shows of it. A rerun's folder, such as run2, lies in the one that is named after its layout."""
        name = self.folder.name
        return f"{self.folder.parent.name}_{name}" if re.fullmatch(r"run\d+", name) else name

    @property
    def processes(self) -> int:
        return self.nodes if self.script else self.ranks


@dataclass(frozen=True)
class Ending:
    """How a launch ended. `stopped` means that its watcher ended it, and `lost` that the cluster did."""

    reason: Literal["finished", "stopped", "failed", "host_oom", "timeout", "stalled", "lost"]
    rank: int = 0  # the first process to fail
    exit_code: int = 0  # negative for a signal
    seconds: float = 0.0
    detail: str = ""


class SilenceError(SchedulerError):
    """The scheduler did not answer, even after retries."""


class NotStartedError(SchedulerError):
    """A launch did not start within its `wait_seconds`. The cluster may simply be busy."""


Watcher = Callable[[], bool]  # is called every so often while the program runs, and returns whether to stop it


class Launcher(Protocol):
    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        """Returns when no process of the launch is left. Several threads may call it at once."""

    def admit(self, launch: Launch) -> str:
        """Says how the launch would be run, and starts nothing. Raises SchedulerError if it would be refused."""

    def can_rejoin(self, folder: Path) -> bool:
        """Whether a killed controller left a launch in this folder, which `run` would wait for and not repeat."""
