"""What a launcher is asked to run, and what it can tell of the end."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Calls `main([folder])` of a Python module in each rank, with RANK, LOCAL_RANK and WORLD_SIZE set."""

    module: str
    folder: Path
    ranks: int
    max_seconds: float
    stall_seconds: float  # the longest that the heartbeat file may go untouched
    # Imports the module once and forks the ranks from it. That fails if the import starts CUDA.
    share_imports: bool
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    reason: Literal["finished", "failed", "host_oom", "timeout", "stalled"]
    rank: int = 0  # the first to fail
    exit_code: int = 0  # negative for a signal
    seconds: float = 0.0


class Launcher(Protocol):
    def run(self, launch: Launch) -> Ending:
        """Returns when no process of the launch is left. Several threads may call it at once."""
