"""What the launchers of Slurm and Kubernetes share: their jobs outlive this process unless it cancels them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Self

from hpsearch.core.errors import SchedulerError


class Submitter(ABC):
    def __init__(self, closing: threading.Event, tell: Callable[[str], None]) -> None:
        self._closing, self._tell = closing, tell
        self._submitting = threading.Lock()
        self._live: set[Path] = set()  # the folders of the jobs that it has submitted or rejoined

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        with self._submitting:
            for folder in list(self._live):
                try:
                    self._withdraw(folder)
                except SchedulerError as error:
                    self._tell(f"Could not cancel a job ({error}). {self._how_to_withdraw(folder)}")

    @abstractmethod
    def _withdraw(self, folder: Path) -> None: ...

    @abstractmethod
    def _how_to_withdraw(self, folder: Path) -> str: ...
