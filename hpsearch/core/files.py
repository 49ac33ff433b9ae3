"""Helpers that read only the end of a file, and that write a file so that no reader sees half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def tail(path: Path, size: int = 2**16) -> str:
    """The last `size` bytes of a file as text, or an empty string if the file is missing."""
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - size, 0))
            return file.read(size).decode(errors="replace")
    except FileNotFoundError:
        return ""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds `path` to any OSError. A full disk's error names no file, and other errors would name a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomically(path: Path, text: str) -> None:
    """Writes UTF-8. Any bytes of a user's text that were not valid UTF-8 are written back unchanged."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if text.startswith("#!"):
                temporary.chmod(temporary.stat().st_mode | 0o111)
            temporary.replace(path)
    finally:
        with suppress(OSError):  # it is already gone on success, and an error here must not hide the first one
            temporary.unlink()
