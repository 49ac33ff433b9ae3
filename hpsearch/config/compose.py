"""Builds Settings from arguments and config files. Hydra composes them, and pydantic validates the result."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hpsearch.config import legacy
from hpsearch.config.arguments import Given, parse_arguments
from hpsearch.config.files import (
    CONF,
    config_folders,
    notes_on_encoding,
    options,
    primary_configs,
    read_option,
    use_config_dir,
)
from hpsearch.config.settings import Settings
from hpsearch.config.short_keys import training_only
from hpsearch.config.source import (
    ARGUMENTS,
    DEFAULTS,
    GROUPS,
    ROOT,
    Source,
    Tree,
    option_names,
    preset_name,
    shipped_defaults,
    unknown_option,
    unresolved,
    usual_choices,
    with_texts,
)
from hpsearch.config.validation import shown, unknown_choice, validated
from hpsearch.core.errors import InputError
from hpsearch.core.knobs import SERVING_KNOBS
from hpsearch.trainers.registry import FINETUNING_ENGINE, USUAL_ENGINE

__all__ = ["Composition", "Given", "compose", "load_settings", "parse_arguments"]

_ABSENT = object()
_LAST = f"{ARGUMENTS}@_global_"  # this group ends the defaults list, so it overrides every file
_INFERENCE = "search_config.inference_settings"
_INSTEAD_OF = {"mode": "only --multirun sweeps", "searchpath": "use --config-dir", "launcher": "use cluster=NAME"}


@dataclass(frozen=True)
class Layer:
    """One config of the final defaults list, with its keys moved to their full paths."""

    name: str
    package: str
    file: Path | None
    tree: Tree
    hydra: object  # its own `hydra` section


@dataclass(frozen=True)
class Composition:
    job: Tree  # interpolations are not resolved yet
    hydra: Tree
    layers: list[Layer]  # everything above the shipped defaults; a later layer wins
    has_inference_settings: bool

    def resolved(self) -> Tree:
        setup_globals()  # for ${now:...}
        # Hydra's resolver for ${hydra:...} reads a global, which belongs to whichever program imported hpsearch.
        tree = with_texts(legacy.DEFAULTS | self.job, lambda text: re.sub(r"(?<!\\)\$\{hydra:", "${hydra.", text))
        tree["hydra"] = with_texts(self.hydra, literal)
        try:
            tree = cast(Tree, OmegaConf.to_container(OmegaConf.create(tree), resolve=True))
        except (OmegaConfBaseException, RecursionError) as error:
            raise unresolved(error) from None
        return {key: tree[key] for key in self.job}

    def settings(self) -> Settings:
        keys = {key: value for key, value in self.resolved().items() if key not in legacy.DEFAULTS}
        settings = validated(Settings, keys | {"has_inference_settings": self.has_inference_settings})
        own = [layer.tree for layer in self.layers if not (layer.file and layer.file.is_relative_to(CONF))]
        return settings.stated_by(lambda key: any(_at(tree, key, None) is not None for tree in own))


def load_settings(given: Given) -> Settings:
    settings = compose(given).settings()
    if not (settings.from_job or settings.from_log):
        return settings
    from hpsearch.config.own_job import read_own_job  # imported late, since it loads a shell parser

    def above(keys: Mapping[str, object]) -> Settings:
        implied = {key: with_texts(value, literal) for key, value in keys.items() if key not in given.values}
        return compose(replace(given, values=implied | given.values)).settings()

    no_preset = {"search_config": "hf/auto"}  # a preset's shape would be mistaken for the user's
    own = read_own_job(above(no_preset), given.values)
    return above(no_preset | dict(own.keys)).of_own_job(own)


def compose(given: Given, for_sweep: bool = False) -> Composition:
    """Composes the config and fills in `given.notes`. Before a sweep, a group may still be left as ???."""
    use_config_dir(given.config_dir, given.config_path, has_own_names=_names_own_files(given))
    composed = _compose(given, USUAL_ENGINE, for_sweep)
    if str(composed.hydra["runtime"]["choices"].get("engine")).lower() == "auto":
        engine = _usual_engine(composed.job["search_config"])  # known only once the preset is composed
        if engine not in option_names("engine"):
            raise unknown_option("engine", engine)
        composed = composed if engine == USUAL_ENGINE else _compose(given, engine, for_sweep)
    given.notes[:] = [*legacy.notes([layer.tree for layer in composed.layers]), *_notes(composed.layers)]
    if str(composed.job["run_training_hp_search"]).lower() == "false":
        given.notes.extend(training_only(given.values, SERVING_KNOBS))
    return composed


def whole_option(group: str, name: str, key: str, also_allowed: Iterable[str] = ()) -> Tree:
    """Reads a card or a trainer profile as read_option does, and also applies its own defaults list."""
    content = read_option(group, name, key, also_allowed)
    if "defaults" not in content:
        return content
    loader = _Loader(Source(cards_are_files=True))
    try:
        config = loader.load_configuration(f"{group}/{name}", [], RunMode.RUN)
    except (HydraException, ValueError, RecursionError) as error:
        raise _as_input_error(error) from None
    return dict(cast(Tree, OmegaConf.to_container(config)).get(group, {}))


def literal(text: str) -> str:
    """Escapes text so that OmegaConf interpolates nothing in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


class _Loader(ConfigLoaderImpl):
    """Hydra's loader without its global search path, store and plugins, which a caller of hpsearch.api may be using."""

    def __init__(self, source: Source) -> None:
        super().__init__(ConfigSearchPathImpl())
        schemas = StructuredConfigSource("schema", "structured://")
        schemas.store = copy.copy(schemas.store)
        schemas.store.repo = {}
        self.repository.sources = [source, schemas]
        self.layers: list[Layer] = []
        self._source = source

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """Records each config as a layer. This is the only place where Hydra reveals under which key a config goes."""
        loaded, name = super()._load_single_config(default, repo), str(default.config_path)
        if name in (DEFAULTS, "hydra/config"):
            return loaded
        file, tree = self._source.files.get(name), cast(Tree, OmegaConf.to_container(loaded.config))
        tree = _normalized(tree, self._source.defaults, f"{file}: " if file else "")
        self.layers.append(
            Layer(name, default.package or "_global_", file, tree, self._source.hydra_sections.get(name))
        )
        return replace(loaded, config=OmegaConf.create(tree))


def _compose(given: Given, auto_engine: str, for_sweep: bool) -> Composition:
    choices, arguments, removed = _split_arguments(given)
    primary = _primary_config(given)
    is_released = primary == "config" and not given.config_path
    appended = set[str]()
    while True:
        loader = _Loader(
            Source(primary=primary, outranks_groups=is_released, arguments=arguments, auto_engine=auto_engine)
        )
        overrides = ["+" * (group in appended) + choice for group, choice in choices.items()]
        try:
            mode = RunMode.MULTIRUN if for_sweep else RunMode.RUN
            config = loader.load_configuration(ROOT, [*overrides, f"+{_LAST}=all"], mode)
            break
        except (HydraException, ValueError, RecursionError) as error:
            unlisted = re.search(r"To append to your default list use \+(\S+?)=", str(error))
            if not unlisted or unlisted[1] in appended:
                raise _as_input_error(error) from None
            appended.add(unlisted[1])  # retry with a +, so that users never have to type one

    job = cast(Tree, OmegaConf.to_container(config))
    hydra = _hydra_section(job.pop("hydra"), given, loader.layers)
    for group in GROUPS[1:]:
        chosen = f"{group}/{hydra['runtime']['choices'].get(group)}"
        if not for_sweep and chosen not in (layer.name for layer in loader.layers):
            raise InputError(f"The defaults list must choose exactly one {group}, such as {usual_choices()[group]}.")
    if "search_config_value" not in given.values:
        job["search_config_value"] = preset_name(str(hydra["runtime"]["choices"].get("search_config")))
    for key, value in removed.items():
        _remove(job, key, value)
    has_inference = _INFERENCE not in removed and any(_at(layer.tree, _INFERENCE, None) for layer in loader.layers)
    return Composition(job, hydra, loader.layers, has_inference)


def _split_arguments(given: Given) -> tuple[dict[str, str], list[Tree], Tree]:
    """Returns the group choices in Hydra's syntax, a config for each other argument, and the keys to remove."""
    choices, arguments, removed = {}, [], {}
    for typed, value in given.values.items():
        key, is_removed = typed.removeprefix("~"), typed.startswith("~")
        if key in usual_choices() and not isinstance(value, dict):
            choices[key] = f"{key}={_quoted(usual_choices()[key] if is_removed else value)}"
        elif given.is_own_group(key) and (is_removed or value is None):
            choices[key] = f"~{key}" if value is None else f"~{key}={_quoted(value)}"
        elif given.is_own_group(key):
            names = re.findall(r"[^\[\],'\" ]+", str(value)) if str(value).startswith("[") else None
            choices[key] = f"{key}=[{','.join(map(_quoted, names))}]" if names else f"{key}={_quoted(value)}"
        elif is_removed:
            removed[key] = value
        else:
            path = key.replace("/", ".").split(".") if key.startswith("hydra/") else key.split(".")
            if path[0] == "defaults":
                raise InputError("defaults is not allowed as an argument. Choose from a group, as in cluster=slurm.")
            arguments.append(reduce(lambda inner, name: {name: inner}, reversed(path), value))
    return choices, arguments, removed


def _quoted(option: object) -> str:
    return QuotedString(str(option), Quote.single).with_quotes()


def _names_own_files(given: Given) -> bool:
    return bool(given.config_name) or any(given.is_own_group(key.lstrip("~")) for key in given.values)


def _primary_config(given: Given) -> str | None:
    name = re.sub(r"(?i)\.ya?ml$", "", given.config_name or "config")
    group, _, option = name.partition("/")
    if name.lower() in primary_configs() or (option and group and option.lower() in options(group)):
        return "config" if name.lower() == "config" else name
    if name.lower() == "config":
        return None
    known = unknown_choice("--config-name", name, dict.fromkeys(["config", *primary_configs()]))
    folders = " and ".join(map(str, config_folders()))
    raise InputError(f"{known} It is the name of a file in {folders}. Give another folder with --config-dir.")


def _normalized(tree: Tree, defaults: Tree, where: str, prefix: str = "") -> Tree:
    """Unlike in Hydra, `hardware` takes a card's name, and a section that is left empty or a ??? changes nothing."""
    kept = {}
    for name, value in tree.items():
        key, usual = f"{prefix}{name}", defaults.get(name)
        if value == "???" or (value is None and isinstance(usual, dict)):
            continue
        if key == "hardware" and not isinstance(value, dict):
            value = {"card": value}
        if isinstance(usual, dict) and isinstance(value, dict):
            value = _normalized(value, usual, where, f"{key}.")
        elif isinstance(usual, dict) and not str(value).startswith("${"):
            fix = f"choose it in the defaults list, as `- {key}: NAME`" if key in GROUPS else f"set {key}.NAME"
            raise InputError(f"{where}{key}={shown(key, value)} is not allowed: it is a section, so {fix}.")
        elif isinstance(usual, list) and isinstance(value, dict):
            value = [value]  # YAML reads a bare {tp} as a mapping, which Hydra would not merge into a list
        kept[name] = value
    return kept


def _remove(job: Tree, key: str, expected: object) -> None:
    """Handles `~key`. A key that has a default gets it back, and any other key is deleted."""
    section, _, name = key.rpartition(".")
    if key.startswith("hydra"):
        return
    if (value := _at(job, key)) is _ABSENT:
        raise InputError(f"~{key} is not allowed: the config has no such key.")
    if expected is not None and re.sub(r"[\s']", "", str(value)) != re.sub(r"[\s']", "", str(expected)):
        raise InputError(f"~{key}={shown(key, expected)} is not allowed: its value is {shown(key, value)}.")
    inner = _at(job, section) if section else job
    inner[name] = _at(shipped_defaults(), key)
    if inner[name] is _ABSENT:
        del inner[name]


def _at(tree: object, key: str, otherwise: object = _ABSENT) -> Any:
    def step(inner: object, name: str) -> object:
        return inner.get(name, otherwise) if isinstance(inner, dict) else otherwise

    return reduce(step, key.split("."), tree)


def _texts(tree: Tree) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _texts(value)
        else:
            yield str(name), " ".join(map(str, value if isinstance(value, list) else [value]))


def _hydra_section(hydra: Tree, given: Given, layers: list[Layer]) -> Tree:
    """Fills in the `hydra` section, which ${hydra:...} and --cfg hydra show."""
    task = [argument for argument in given.repeatable if not argument.startswith("--")]
    hydra["overrides"]["task"] = task
    hydra["job"] |= {"config_name": given.config_name or "config", "override_dirname": ",".join(sorted(task))}
    hydra["job"] |= {"id": str(given.job_number), "num": given.job_number}
    hydra["runtime"]["output_dir"] = hydra["runtime"]["cwd"]
    hydra["runtime"]["config_sources"] = [{"path": str(folder), "schema": "file"} for folder in config_folders()[::-1]]
    del hydra["runtime"]["choices"][_LAST]
    if "hardware" in given.values and isinstance(card := given.values["hardware"], str):
        hydra["runtime"]["choices"]["hardware"] = card
    sweeps = (_at(layer.hydra, "sweeper.params") for layer in layers)
    return hydra | {
        "sweeper": {"params": {key: one for sweep in sweeps if isinstance(sweep, dict) for key, one in sweep.items()}}
    }


def _notes(layers: list[Layer]) -> list[str]:
    asked = [key for layer in layers for key in _INSTEAD_OF if _at(layer.hydra, key, None) not in (None, "RUN", [])]
    notes = [f"hydra.{key} has no effect: {_INSTEAD_OF[key]}." for key in dict.fromkeys(asked)]
    for layer in layers:
        if layer.file and (keys := [key for key, value in _texts(layer.tree) if not value.isascii()]):
            notes += notes_on_encoding(layer.file, f"the text of {', '.join(keys)} is")
    return notes


def _as_input_error(error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(
            "The defaults lists include each other in a circle. Remove the entry that leads back to its own file."
        )
    if isinstance(error, MissingConfigException) and error.options is not None:
        group, _, option = str(error.missing_cfg_file).partition("/")
        return unknown_option(group, option)
    text = str(error.__cause__ or error).partition("Config search path")[0]
    return InputError(f"The config cannot be composed. {' '.join(text.replace(ROOT, 'the defaults list').split())}")


def _usual_engine(search_config: object) -> str:
    """Resolves engine=auto. A malformed search_config is reported later, when Settings is validated."""
    if not isinstance(search_config, dict) or not isinstance(finetuning := search_config["workload"], dict):
        return USUAL_ENGINE
    if (named := str(search_config["default_engine"]).lower()) != "auto":
        return named
    kinds = [str(finetuning[key]).lower() for key in ("objective", "method", "optimizer")]
    return USUAL_ENGINE if kinds == ["lm", "full", "adamw"] and not finetuning["data_file"] else FINETUNING_ENGINE
