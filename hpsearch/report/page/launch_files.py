"""The diff or the launch files that the page shows for copying. The page is for sharing, so none may hold a secret."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hpsearch.core.secrets import find_secret, secret_values

_LONGEST = 50_000  # characters


@dataclass(frozen=True)
class Listing:
    name: str
    text: str
    left_out_since: str | None = None

    @property
    def is_diff(self) -> bool:
        return self.name.endswith(".diff")


def listings(paths: Iterable[Path]) -> list[Listing]:
    """Reads those of the files that exist and are not empty."""
    texts = {path: path.read_text("utf-8", "replace") for path in paths if path.is_file()}
    return [listing(f"{path.parent.name}/{path.name}", text) for path, text in texts.items() if text]


def listing(name: str, text: str) -> Listing:
    if len(text) > _LONGEST:
        return Listing(name, "", "it is too long")
    if secret := find_secret(text, secret_values({})):
        return Listing(name, "", f"it holds {secret}")
    return Listing(name, text)
