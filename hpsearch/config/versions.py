"""Finds the trainer version that launch files are written for: the one stated, checked out or installed."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlparse

from hpsearch.backends.base import Backend
from hpsearch.core.errors import InputError
from hpsearch.core.recipe import Installation, Recipe, Version
from hpsearch.trainers.base import Releases
from hpsearch.trainers.merging import split_command
from hpsearch.trainers.registry import TRAINERS

Stated = Mapping[str, Version | None]  # by the key that states it


def with_version(recipe: Recipe, stated: Stated, backend: Backend, notes: list[str]) -> Recipe:
    trainer = TRAINERS[recipe.trainer]
    if not (releases := trainer.releases):
        refuse_versions(stated)
        return recipe
    found = _of_checkout(recipe, releases)
    if not (found or recipe.path) and (installation := _installation(releases.package, recipe, backend)):
        recipe, found = replace(recipe, installation=installation), Version.of(installation.version)
    chosen = _chosen(stated, releases)
    version = chosen or found
    if recipe.path and recipe.path.is_dir() and not found:
        notes.append(f"Warning: engine.path={recipe.path} does not look like a checkout of {trainer.name}.")
    if chosen and found and chosen != found:
        notes.append(f"Warning: you stated {releases.package} {chosen}, but {found} was found here.")
    if version and not releases.known[0] <= version <= releases.known[-1]:
        how = "stated" if chosen else "found here"
        notes.append(f"Warning: {releases.package} {version} was {how}, and {_known(releases)}.")
    return replace(recipe, version=version)


def refuse_versions(stated: Stated) -> None:
    for key, version in stated.items():
        if version:
            trainers = ", ".join(name for name, trainer in TRAINERS.items() if trainer.releases)
            raise InputError(f"{key}={version} is allowed only for these trainers: {trainers}.")


def _chosen(stated: Stated, releases: Releases) -> Version | None:
    given = {f"{key}={version}": version for key, version in stated.items() if version}
    if len(set(given.values())) > 1:
        raise InputError(f"{' and '.join(given)} are for the same trainer, so they must agree.")
    for setting, version in given.items():
        if version < releases.known[0]:
            raise InputError(f"{setting} is not allowed: {_known(releases)}.")
    return next(iter(given.values()), None)


def _known(releases: Releases) -> str:
    return f"the versions that hpsearch is tested with are {', '.join(map(str, releases.known))}"


def _of_checkout(recipe: Recipe, releases: Releases) -> Version | None:
    """Reads the version of engine.path, or else of the checkout in which the user's script lies."""
    program = split_command(recipe.command).program
    folders = [recipe.path] if recipe.path else Path(program[0]).absolute().parents if program else ()
    return next(filter(None, map(releases.of_checkout, folders)), None)


def _installation(package: str, recipe: Recipe, backend: Backend) -> Installation | None:
    """Finds an installed package from its files, without importing it. It cannot look inside a container."""
    if (cluster := backend.cluster).container and backend.is_remote:
        return None
    starter = Path(split_command(recipe.command).starter)
    programs = (starter if starter.is_absolute() else Path(cluster.python)).parent
    folders = cluster.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    if programs == Path(sys.executable).parent:
        folders += sys.path
    elif programs.is_absolute():
        folders += map(str, programs.parent.glob("lib*/python*/*-packages"))
    else:
        return None
    found, torch = (
        next(iter(importlib.metadata.distributions(name=name, path=list(filter(None, folders)))), None)
        for name in (package, "torch")
    )
    return (
        Installation(found.version, _imported_from(found), Version.of(torch.version) if torch else None)
        if found
        else None
    )


def _imported_from(package: importlib.metadata.Distribution) -> Path:
    """Training containers often install a checkout in place, with pip install -e."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    is_editable = origin.get("dir_info", {}).get("editable")
    return Path(unquote(urlparse(origin["url"]).path) if is_editable else str(package.locate_file("")))
