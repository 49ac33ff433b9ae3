"""The configs that Hydra composes from: the shipped defaults, the groups' files, the user's files and the arguments.

Hydra's own file source would let a shipped file hide the user's. It is also case-sensitive, refuses tabs, and reads
0:30:00 as a number.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, Self

from hydra.conf import JobConf, OverridesConf, RuntimeConf
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hpsearch.backends.registry import BACKENDS
from hpsearch.config.files import CONF, LARGEST_CONFIG, decoded, options, primary_configs, read_option, read_yaml
from hpsearch.config.settings import DECLARED_DEFAULTS
from hpsearch.config.validation import suggestion, unknown_choice
from hpsearch.core.errors import InputError
from hpsearch.core.fields import SIZE
from hpsearch.trainers.registry import ENGINES

Tree = dict[str, Any]

GROUPS = ("hardware", "cluster", "engine", "search_config")  # every job has them
ROOT, DEFAULTS, ARGUMENTS = "_root_", "_defaults_", "_arguments_"  # configs that have no file
_USUAL = "_usual_"
_SHELL_VARIABLE = re.compile(r"(?<!\\)\$\{(?=[A-Z_][A-Z0-9_]*[}:%#/])")  # no key of ours is in capitals
_PACKAGE_HEADER = re.compile(r"(?:\s*+#.*+)*?\s*+#\s*@package[ \t]+(?!_group_)(\S+)")
_GROUP_ENTRY = re.compile(r"((?:(?:optional|override) +)*)/?(.*)")


class Source(ConfigSource):
    """The configs of one composition. ROOT lists the defaults, each group's default option, and the primary config."""

    def __init__(
        self,
        *,
        primary: str | None = None,
        outranks_groups: bool = False,  # the primary config overrides the groups, wherever its _self_ stands
        arguments: Sequence[Tree] = (),
        auto_engine: str = "torch",
        cards_are_files: bool = False,  # in a job, hardware only names a card, whose file is read later
    ) -> None:
        super().__init__("hpsearch", "hpsearch://conf")
        self.files: dict[str, Path] = {}  # the files that were read, by config path
        self.hydra_sections: dict[str, object] = {}  # their `hydra` sections, by config path
        self.defaults = shipped_defaults()
        self._primary, self._outranks_groups, self._auto_engine = primary, outranks_groups, auto_engine
        self._by_name = None if cards_are_files else "hardware"
        self._listed_groups = set[str]()
        self._options = cache(options)
        usual = [f"{_USUAL}/{group}@_global_" for group in GROUPS]
        self._made: dict[str, Tree] = {
            ROOT: {"defaults": [DEFAULTS, *usual, *([f"{primary}@_global_"] if primary else []), "_self_"]},
            DEFAULTS: self.defaults,
            f"{ARGUMENTS}/all": {"defaults": [*(f"{at}@_global_" for at in range(len(arguments))), "_self_"]},
            **{f"{ARGUMENTS}/{at}": tree for at, tree in enumerate(arguments)},
            # Hydra's logging, launcher and output folders are left out. hpsearch has its own.
            "hydra/config": {
                "run": {"dir": "."},
                "output_subdir": None,
                "overrides": OverridesConf(),
                "job": JobConf(name="hpsearch", chdir=False),
                "runtime": RuntimeConf(),
            },
        }

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Hydra copies its sources, but the caller needs what this instance records

    @staticmethod
    def scheme() -> str:
        return "hpsearch"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == ARGUMENTS or bool(self._options(config_path))

    def is_config(self, config_path: str) -> bool:
        group, name = _split(config_path)
        if config_path in self._made or group in (_USUAL, self._by_name):
            return True
        return self._find(group, name) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        group, name = _split(config_path)
        package = None
        if config_path in self._made:
            content = self._made[config_path]
        elif group == _USUAL:  # Hydra walks a defaults list from its end, so it has seen the user's entries by now
            entries = [] if name in self._listed_groups else [{f"/{name}@_global_.{name}": usual_choices().get(name)}]
            content = {"defaults": entries}
        elif group == self._by_name:
            content = {"card": name}
        else:
            content, package = self._read(config_path)
        if "hydra" in content:  # it may hold interpolations that do not parse, and is not merged
            content = dict(content)
            self.hydra_sections[config_path] = content.pop("hydra")
        where = f"{self.files[config_path]}: " if config_path in self.files else ""
        return ConfigResult(self.provider, self.full_path(), as_config(content, where), {"package": package})

    def _find(self, group: str, name: str) -> tuple[str, Tree] | None:
        """Returns the name of the option's file, or "" if it has none, and the keys that the name itself implies."""
        registered = _registered(group).get(name, {})
        if name in (self._options(group) if group else primary_configs()):
            return name, registered
        if registered:
            return "", registered
        family, _, size = name.partition("/")
        if group == "search_config" and SIZE.fullmatch(size) and f"{family}/unknown_size" in self._options(group):
            return f"{family}/unknown_size", {"train_settings": {"model_size_in_b": size}}
        if (group, name) == ("engine", "auto"):
            return self._find(group, self._auto_engine)
        return ("", {}) if not group and name in ("config", "inference") else None  # always loaded anyway

    def _read(self, config_path: str) -> tuple[Tree, str | None]:
        """Returns a file's content, and the package that its `# @package` header names."""
        group, typed = _split(config_path)
        name, implied = self._find(group, typed) or ("", {})
        if not name:
            return implied, None
        path = self.files[config_path] = self._options(group)[name] if group else primary_configs()[name]
        content = read_option(group, name, group) if group else read_yaml(path)
        for key, value in implied.items():  # a size overrides the file's, but a backend's name is only a default
            own = content.get(key)
            content[key] = own | value if isinstance(own, dict) and isinstance(value, dict) else own or value
        entries = self._defaults_list(path, content.pop("defaults", None) or [], config_path)
        header = _PACKAGE_HEADER.match(decoded(path, LARGEST_CONFIG))
        return content | {"defaults": entries}, header[1] if header else None

    def _defaults_list(self, path: Path, written: object, config_path: str) -> list[Any]:
        """Rewrites a defaults list as Hydra needs it: one group in each entry, a `_self_`, and the overrides last."""
        if not isinstance(written, list) or not all(isinstance(entry, str | dict) for entry in written):
            raise InputError(f"{path}: defaults must be a list, with entries such as `- cluster: slurm` or `- _self_`.")
        ours, others, overrides = dict[str, Tree](), list[Any](), list[Tree]()
        is_first = self._outranks_groups and config_path == self._primary
        for entry in written:
            if isinstance(entry, str):
                others.append(self._beside(config_path, entry))
                continue
            for key, option in entry.items():
                keywords, group = _GROUP_ENTRY.fullmatch(str(key)).groups()  # type: ignore[union-attr]
                if group.startswith("hydra/"):
                    continue
                if group in GROUPS and "optional" in keywords and not self._may_exist(f"{group}/{option}"):
                    continue  # the default option stays in place
                if group in GROUPS:  # a group's keys have the same path, whichever file chooses it
                    key = f"{keywords}/{group}@_global_.{group}"
                if "override" in keywords:
                    overrides.append({key: option})
                    continue
                self._listed_groups.add(group)
                if group in GROUPS and is_first:
                    ours[group] = {key: option}
                else:
                    others.append({key: option})
        itself = [] if "_self_" in others else ["_self_"]
        return [*(ours[group] for group in GROUPS if group in ours), *others, *itself, *overrides] if written else []

    def _may_exist(self, config_path: str) -> bool:
        group, name = _split(config_path)
        return "${" in name or self._find(group, name) is not None

    def _beside(self, config_path: str, entry: str) -> str:
        """Puts a base preset's keys beside those of the preset that builds on it.

        Hydra would nest them under the family's name.
        """
        group, name = _split(config_path)
        if group != "search_config" or entry == "_self_" or "@" in entry:
            return entry
        paths = (
            [entry[1:]] if entry.startswith("/") else [f"{group}/{name.partition('/')[0]}/{entry}", f"{group}/{entry}"]
        )
        presets = (path for path in paths if path.startswith(f"{group}/") and self.is_config(path))
        return next((f"/{path}@_here_" for path in presets), entry)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [] if results_filter is ObjectType.GROUP else option_names(config_path)


def shipped_defaults() -> Tree:
    """Returns every key with its default."""
    tree = read_yaml(CONF / "config.yaml")
    del tree["defaults"]
    tree["search_config"] |= read_yaml(CONF / "inference.yaml")["search_config"]
    for key, value in DECLARED_DEFAULTS.items():
        *sections, name = key.split(".")
        reduce(lambda inner, section: inner.setdefault(section, {}), sections, tree)[name] = value
    return tree


@cache
def usual_choices() -> dict[str, str]:
    entries = read_yaml(CONF / "config.yaml")["defaults"]
    return {group: option for entry in entries if isinstance(entry, dict) for group, option in entry.items()}


def option_names(group: str) -> list[str]:
    return sorted({*options(group), *_registered(group)})


def _registered(group: str) -> dict[str, Tree]:
    """A backend or a trainer needs no file in conf/ to be chosen."""
    key, names = {"cluster": ("type", list(BACKENDS)), "engine": ("name", ENGINES)}.get(group, ("", []))
    return {name: {key: name} for name in names if not (CONF / group / f"{name}.yaml").exists()}


def preset_name(chosen: str) -> str:
    """Returns the preset's name in the letter case of its file."""
    _, name = _split(f"search_config/{chosen}")
    path = options("search_config").get(name)
    return "/".join(path.with_suffix("").parts[-1 - name.count("/") :]) if path else name


def unknown_option(group: str, chosen: str) -> InputError:
    if not (known := option_names(group)):
        return InputError(f"A defaults list names {group}: {chosen}, but no folder {group} has any config files.")
    if group != "search_config":
        return unknown_choice(group, chosen, known)
    family = chosen.lower().partition("/")[0]
    if own := [preset for preset in known if preset.startswith(f"{family}/")]:
        sized = [f"or any size, as in {family}/13b"] if f"{family}/unknown_size" in known else []
        return unknown_choice(group, chosen, [*own, *sized])
    families = ", ".join(sorted({preset.partition("/")[0] for preset in known if "/" in preset}))
    hint = suggestion(chosen, known) or f" For a model on the Hugging Face hub, write model={chosen}." * ("/" in chosen)
    return InputError(f"search_config={chosen} names no known family.{hint} Allowed: {families}.")


def as_config(tree: Tree, where: str = "") -> DictConfig:
    """Makes an OmegaConf config, in which `${NAME}` in capitals is left for the shell."""
    try:
        return DictConfig(with_texts(tree, lambda text: _SHELL_VARIABLE.sub(r"\\${", text)))
    except OmegaConfBaseException as error:
        raise unresolved(error, where) from None


def unresolved(error: Exception, where: str = "") -> InputError:
    key, problem = getattr(error, "full_key", None) or "An interpolation", str(error).partition("\n")[0]
    return InputError(f"{where}{key} cannot be resolved: {problem}. To keep ${{ as text, write \\${{.")


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts(item, change) for item in value]
    return change(str(value)) if isinstance(value, str | Path) else value


def _split(config_path: str) -> tuple[str, str]:
    """Splits a config path into its group and its name. The group is empty for a top-level file."""
    path = re.sub(r"(?i)\.ya?ml$", "", config_path)
    group, _, name = path.partition("/") if "/" in path else ("", "", path)
    return group, name.lower()
