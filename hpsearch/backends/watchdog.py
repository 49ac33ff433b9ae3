"""Decides that a launch has taken too long, or hangs."""

import time
from contextlib import suppress

from hpsearch.backends.launch import Ending, Launch
from hpsearch.core.protocol import HEARTBEAT_FILE


class Watchdog:
    """Uses only this machine's clock, because another node's clock may differ."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._last_beat = launch, 0
        self._start = self._last_progress = time.monotonic() + launch.startup_seconds

    def verdict(self) -> Ending | None:
        launch, now = self._launch, time.monotonic()
        with suppress(FileNotFoundError):
            if (beat := (launch.folder / HEARTBEAT_FILE).stat().st_mtime_ns) != self._last_beat:
                self._last_beat, self._last_progress, self._start = beat, now, min(self._start, now)
        if now - self._start > launch.max_seconds:
            return Ending("timeout")
        return Ending("stalled") if now - self._last_progress > launch.stall_seconds else None
