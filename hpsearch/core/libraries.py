"""The versions of torch and transformers that the built-in engine needs. Nothing else needs either library."""

import importlib.metadata

from hpsearch.core.recipe import Version

OLDEST = {"torch": Version(2, 10), "transformers": Version(5, 17)}
NEWEST_TESTED_TORCH = Version(2, 14)


def installed_version(library: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=library)), None)


def why_too_old(library: str, version: str) -> str | None:
    if (release := Version.of(version)) and release >= OLDEST[library]:
        return None
    return f"trials need {library} {OLDEST[library]} or newer, but {version} is installed"
