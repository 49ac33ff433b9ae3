"""--cfg and --info: the composed config, and where it came from. Nothing is run or written."""

import re
from collections.abc import Collection

import yaml

from hpsearch.config.arguments import Given
from hpsearch.config.compose import Composition, compose
from hpsearch.config.files import config_folders
from hpsearch.config.short_keys import full_key
from hpsearch.config.validation import may_be_secret, suggestion
from hpsearch.core.errors import InputError
from hpsearch.core.secrets import secret_values

_HIDDEN = "***"
_PLAIN = re.compile(r"true|false|True|False|-?(0|[1-9]\d*)(\.(0|\d*[1-9]))?", re.ASCII)  # YAML reads these as they look


def show(given: Given, part: str, package: str | None = None, resolve: bool = False) -> None:
    """A config with a bad value is still shown, and then refused."""
    composed = compose(given)
    try:
        validated, problem = composed.settings().model_dump(warnings=False), None
    except InputError as error:
        validated, problem = {}, error
    tree = {"hydra": composed.hydra} if part != "job" else {}
    tree |= (composed.resolved() if resolve else composed.job) if part != "hydra" else {}
    environment = (validated.get("cluster") or {}).get("environment") or {}
    chosen = _for_reading("", tree, validated, secret_values(environment))
    path = full_key(package).split(".") if package and package != "_global_" else []
    for name in path:
        if not isinstance(chosen, dict) or name not in chosen:
            hint = suggestion(name, chosen if isinstance(chosen, dict) else [])
            raise InputError(f"--package {package} is not allowed: the {part} config has no {name}.{hint}")
        chosen = chosen[name]
    header = f"# @package {'.'.join(path)}\n" if path and isinstance(chosen, dict) else ""
    text = yaml.safe_dump(chosen, sort_keys=False, allow_unicode=True, width=2**16)
    print(header + text.removesuffix("...\n"), end="")
    if problem:
        raise problem


def info(given: Given, topic: str) -> None:
    composed = compose(given)
    if topic in ("all", "plugins"):
        print("Hydra's plugins are not loaded. hpsearch starts its own trials, and runs a sweep's jobs in turn.\n")
    if topic in ("all", "config", "searchpath"):
        print("Config search path, in which the first file of a name wins:")
        print(*(f"  {folder}" for folder in reversed(config_folders())), "", sep="\n")
    if topic in ("all", "config", "defaults", "defaults-tree"):
        print("Defaults List, in which a later config wins:", *_defaults_list(composed), "", sep="\n")
    if topic in ("all", "config"):
        show(given, "job")


def _defaults_list(composed: Composition) -> list[str]:
    rows = [
        ("Config path", "Package", "File"),
        ("the shipped defaults", "_global_", config_folders()[0] / "config.yaml"),
    ]
    rows += [
        (layer.name, layer.package, layer.file or "") for layer in composed.layers if not layer.name.startswith("_")
    ]
    rows += [("the command line", "_global_", "")]
    names, packages = (max(len(str(row[column])) for row in rows) for column in (0, 1))
    return [f"  {name:{names}}  {package:{packages}}  {file}".rstrip() for name, package, file in rows]


def _for_reading(name: str, value: object, validated: object, secrets: Collection[str]) -> object:
    """Hides secrets, and turns typed text into the numbers and lists that it stands for."""
    if isinstance(value, dict):
        inner = validated if isinstance(validated, dict) else {}
        return {key: _for_reading(str(key), item, inner.get(key), secrets) for key, item in value.items()}
    if value is not None and may_be_secret(name, value, secrets):
        return _HIDDEN
    line, is_text = str(value), isinstance(value, str) and "${" not in value
    if is_text and isinstance(validated, tuple) and (line.startswith("[") or re.fullmatch(r"\d+(, ?\d+)+", line)):
        value = list(validated)
    if isinstance(value, list):
        return [_for_reading("", item, None, secrets) for item in value]
    return yaml.safe_load(line) if is_text and _PLAIN.fullmatch(line) else value
