"""Runs a scheduler's client, and retries a request that gets no answer."""

import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from hpsearch.backends.launch import SilenceError
from hpsearch.core.errors import SchedulerError

_PAUSE_SECONDS, _COMMAND_SECONDS = 2, 120

Answer = TypeVar("Answer")


class NoAnswerError(SchedulerError):
    """The scheduler did not answer, so it may or may not have carried out the request."""


class RefusalError(SchedulerError):
    """The scheduler refused the request. The message is the scheduler's own."""


def run_client(
    command: Sequence[str], stdin: str = "", folder: Path | None = None, environment: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=stdin,
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            start_new_session=True,  # so that Ctrl-C cannot interrupt a submission halfway
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{command[0]} did not answer in {_COMMAND_SECONDS} s") from None
    except FileNotFoundError:
        raise SchedulerError(f"{command[0]} is not on the PATH") from None


def patiently(ask: Callable[[], Answer], closing: threading.Event, seconds: float, scheduler: str) -> Answer:
    """Repeats `ask` until the scheduler answers. Raises SilenceError if it has not done so after `seconds`."""
    until = time.monotonic() + seconds
    while not closing.is_set():
        try:
            return ask()
        except NoAnswerError as error:
            if time.monotonic() > until:
                silence = f"{seconds / 60:g} minutes" if seconds > 60 else f"{seconds:g} s"
                advice = "Run the same command again once it is back."
                raise SilenceError(f"{scheduler} has not answered for {silence}: {error}. {advice}") from None
            closing.wait(_PAUSE_SECONDS)
    raise RuntimeError("the launcher is closed")
