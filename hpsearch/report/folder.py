"""The results folder: where each file goes, and how one search's outputs make way for another's."""

import fcntl
import itertools
import json
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.files import write_atomically


class ResultsFolder:
    """One search's files. All the searches of a model lie under one root, and share its lock and its page."""

    def __init__(
        self,
        root: Path,
        *,
        candidates: str,
        logs: str,
        summary: str,
        failures: str,
        page_part: str,
        of_plan: Iterable[str] = (),
        of_winner: Iterable[str] = (),
    ) -> None:
        self.root, self.final = root, (final := root / "final_result")
        self.launch, self.page = final / "launch", final / "report.html"
        self.scaling, self.comparison_part = root / "scaling.csv", final / ".comparison.html"
        self.candidates, self.logs, self.compiled = root / candidates, root / logs, root / ".compiled"
        self.summary, self.failures, self.page_part = final / summary, final / failures, final / page_part
        self.of_plan = [self.candidates, *(root / name for name in of_plan)]
        self.of_winner = [self.summary, *(final / name for name in of_winner), self.page_part]  # they go with it
        self._owners_file = self.root / ".owners.json"  # the fingerprint that wrote each output
        self._claiming = threading.Lock()
        self._earlier: Path | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops this lock when its holder dies, so it cannot go stale."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = (self.root / ".lock").open("a")
        except OSError as error:
            raise InputError(f"Cannot write to {self.root} (base_results_dir): {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another hpsearch is using {self.root}. Wait, or set base_results_dir.") from None
            except OSError as error:
                raise InputError(
                    f"Cannot lock {lock.name}: {error.strerror}. Without that lock, two searches could damage each "
                    "other's trials. Set base_results_dir to a file system that supports flock. Lustre needs the "
                    "mount option flock, and NFS its lock service."
                ) from None
            yield

    def claim(self, paths: Iterable[Path], fingerprint: str) -> Path | None:
        """Makes these outputs this fingerprint's. Returns where another's were moved, if any were."""
        names = {path: str(path.relative_to(self.root)) for path in paths}
        with self._claiming:
            owners = self._owners()
            moved = self.set_aside(path for path, name in names.items() if owners.get(name) != fingerprint)
            owners |= dict.fromkeys(names.values(), fingerprint)
            write_atomically(self._owners_file, json.dumps(owners, indent=1))
        return moved

    def page_parts(self) -> list[Path]:
        """Returns the stored part of the page of every search here, with that of training first."""
        parts = (path for path in self.final.glob(".*.html") if path != self.comparison_part)
        return sorted(parts, key=lambda path: (path.name != ".training.html", path.name))

    def owner_of(self, path: Path) -> str | None:
        return self._owners().get(str(path.relative_to(self.root)))

    def set_aside(self, paths: Iterable[Path]) -> Path | None:
        present = [part for path in paths if path.exists() for part in self._parts_of(path)]
        if not present:
            return None
        if self._earlier is None:
            stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
            options = (self.root / "earlier" / (f"{stamp}_{n}" if n > 1 else stamp) for n in itertools.count(1))
            self._earlier = next(option for option in options if not option.exists())
        for path in present:
            target = self._earlier / path.relative_to(self.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return self._earlier

    def _parts_of(self, path: Path) -> list[Path]:
        """A file that has an owner of its own stays when the rest of its folder goes."""
        owned = {self.root / name for name in self._owners()}
        children = list(path.iterdir()) if path.is_dir() else []
        return [child for child in children if child not in owned] if owned & set(children) else [path]

    def _owners(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._owners_file.read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}  # outputs of unknown origin are set aside, never overwritten
