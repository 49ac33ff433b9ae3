"""What the user's command, config and checkout say about their torchtitan."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from hpsearch.core.errors import InputError
from hpsearch.core.files import tail
from hpsearch.core.model import Model
from hpsearch.core.recipe import Recipe, Version
from hpsearch.trainers.merging import Command, option_values, split_command
from hpsearch.trainers.torchtitan import flavors
from hpsearch.trainers.torchtitan.flavors import Flavor

TOML, BETWEEN, PYTHON = Version(0, 2), Version(0, 3), Version(0, 4)


@dataclass(frozen=True)
class Setup:
    version: Version
    command: Command
    values: dict[str, Any]  # from the user's TOML file and options, under names such as model.hf_assets_path
    names_model: bool  # the user has a config, and so has chosen a model, if only by leaving the default

    @property
    def is_python(self) -> bool:
        return self.version >= PYTHON

    @property
    def selection(self) -> tuple[str, str]:
        """The user's module and config function, or for a TOML file their model name and flavor."""
        if self.is_python:
            return self.values.get("module", ""), self.values.get("config", "")
        return str(self.values.get("model.name", "llama3")), str(self.values.get("model.flavor", "debugmodel"))

    @property
    def named_flavor(self) -> Flavor | None:
        """The flavor that the user chose. None if they chose no model, or one whose shape we do not know."""
        if not self.names_model:
            return None
        return (flavors.of_recipe if self.is_python else flavors.in_toml)(*self.selection)

    def is_on(self, switch: str) -> bool:
        """Returns whether a switch is on. An option, or its `no_` form, overrides the TOML file."""
        is_off = switch.replace(".", ".no_") in self.values
        return not is_off and str(self.values.get(switch, False)).lower() != "false"

    def listed(self, key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Returns a list from the TOML file, or the comma-separated words of an option."""
        value = self.values.get(key, default)
        return tuple(map(str, value)) if isinstance(value, list | tuple) else tuple(str(value).split(","))

    @property
    def compiled_parts(self) -> tuple[str, ...]:
        return self.listed("compile.components", ("model", "loss")) if self.is_on("compile.enable") else ()

    @property
    def compiles(self) -> bool:
        return "model" in self.compiled_parts

    @property
    def may_quantise(self) -> bool:
        """Whether the config may quantise.

        What the user's own function does is seen only when the launch file calls it.
        """
        if not self.is_python:
            return bool(re.search(r"quantize\.|float8", str(self.values.get("model.converters"))))
        return self.names_model and (not self.named_flavor or "fp8" in self.selection[1])

    @property
    def stock(self) -> list[Flavor]:
        return [flavor for flavor in flavors.FLAVORS if self.is_python or flavor.is_in_toml]

    def flavor_for(self, model: Model) -> Flavor | None:
        """Returns the flavor to launch.

        It can replace the user's choice in a TOML file, but not in a config function.
        """
        if (named := self.named_flavor) and not named.differences(model):
            return named
        if self.is_python and self.names_model:
            return None
        stock = [] if model.inspected else self.stock
        return next((one for one in stock if one.shape.family == model.family and not one.differences(model)), None)


@lru_cache(maxsize=16)
def setup_of(recipe: Recipe) -> Setup:
    """The form of the user's own config decides the format. If they have no config, their version decides."""
    command = split_command(recipe.command)
    options = {name.replace("-", "_"): value for name, value in option_values(command.arguments).items()}
    if ("module" in options) != ("config" in options):
        raise InputError(
            "production.command is not allowed: torchtitan takes --module and --config together, "
            "after -m torchtitan.train or your Python script."
        )
    if "module" in options:
        if recipe.config is not None:
            raise InputError(
                "A TOML config is not allowed together with --module: no version of torchtitan reads both."
            )
        version = recipe.version if recipe.version and recipe.version > TOML else PYTHON
        return Setup(version, command, options, names_model=True)
    version = min(recipe.version or TOML, TOML) if recipe.config is not None else recipe.version or TOML
    filed = {f"{name}.{key}": value for name, table in read_toml(recipe.config).items() for key, value in table.items()}
    return Setup(
        version, command, filed | options, names_model=version <= TOML and bool(recipe.config or recipe.command)
    )


def read_toml(text: str | None) -> Any:
    try:
        config = tomlkit.parse(text or "")
    except TOMLKitError as error:
        raise InputError(f"production.config is not valid TOML: {error}.") from None
    if loose := [name for name, table in config.items() if not isinstance(table, dict)]:
        raise InputError(f"production.config is not allowed: {loose[0]} stands outside any [section].")
    return config


def version_of_checkout(folder: Path) -> Version | None:
    """Goes by how the checkout reads configs, since its main branch carries an earlier release's version number."""
    config = folder / "torchtitan" / "config"
    if (config / "loader.py").exists():
        number = re.match(r"(\d+)\.(\d+)", tail(folder / "assets" / "version.txt"))
        return max(PYTHON, Version(int(number[1]), int(number[2]))) if number else PYTHON
    if (config / "job_config.py").exists():
        return TOML
    return BETWEEN if (config / "manager.py").exists() else None
