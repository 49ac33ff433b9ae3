"""Reads one JSON file of a Hugging Face model, from this machine or from the hub. No weights are fetched."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hpsearch.core.errors import InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def local_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (unlike Path's, it accepts an unknown ~user)


def locate(key: str, name: str, files: Sequence[str]) -> Path:
    """Finds a file from a path, or from a folder or hub repository that holds one of `files`. `key` is for errors."""
    path, wanted = local_path(name), " or ".join(files)
    if os.path.isdir(path):  # noqa: PTH112 (a name that is too long is not an error here)
        if found := [path / file for file in files if (path / file).exists()]:
            return found[0]
        raise InputError(f"{key}={name} is a folder without {wanted}.")
    if os.path.exists(path):  # noqa: PTH110
        return path
    if not _HUB_NAME.fullmatch(name) or name.lower().endswith(".json"):
        raise InputError(f"{key}={name}: there is no such file or folder.")
    for file in files:
        if downloaded := _download(key, name, file):
            return downloaded
    raise InputError(f"{key}={name}: that repository has no {wanted}.")


def read_json(path: Path, most_megabytes: int) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not an ordinary file.")
        if path.stat().st_size > most_megabytes * 10**6:
            raise InputError(f"{path} is larger than the limit of {most_megabytes} MB.")
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold one object, as in {{"key": value}}.')
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key} is given twice")
    return content


def _download(key: str, repository: str, file: str) -> Path | None:
    """Downloads one file from the hub. Returns None if the repository lacks it."""
    setting, short_key = f"{key}={repository}", key.replace("hf_config", "model")
    instead = f"or give the path of a copy of its {file} as {short_key}=PATH"
    if find_spec("huggingface_hub") is None:
        raise InputError(
            f"{setting} is not a local path. To fetch it from the hub, install huggingface-hub, {instead}."
        )
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    errors: Any = import_module("huggingface_hub.utils")  # every release has all the errors here
    try:
        return Path(hf_hub_download(repository, file))
    except errors.GatedRepoError:
        fix = f"Accept its terms on the hub and run `hf auth login`, {instead}."
        raise InputError(f"{setting}: that repository is gated. {fix}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "If it is private, run `hf auth login`."
        raise InputError(
            f"{setting} is not a local path, and there is no repository on the hub by that name. {fix}"
        ) from None
    except OSError as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise InputError(
            f"{setting} is not a local path, and could not be fetched from the hub ({cause}). "
            f"Check the name and the connection, {instead}."
        ) from None
