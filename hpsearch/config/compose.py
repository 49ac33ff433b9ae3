"""From command-line arguments to Settings, through Hydra."""

import re
from collections.abc import Sequence
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hpsearch.config.files import CONF, options, read_yaml, suggestion, unknown_choice, validated
from hpsearch.config.settings import Settings
from hpsearch.core.errors import InputError

_DEFAULT_SEARCH_CONFIG = "gpt3/tiny"
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([mbt])")
_BILLIONS = {"m": 1e-3, "b": 1, "t": 1e3}
_GROUPS = ("cluster", "engine")
_PLAIN = re.compile(r"[\w.+/-]*|\[.*\]|\{.*\}|'.*'|\".*\"|.*\$\{.*", re.ASCII | re.DOTALL)


def parse_arguments(arguments: Sequence[str]) -> dict[str, str]:
    given = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(r"\+{0,2}\w+(\.\w+)*", key):
            raise InputError(f"{argument!r} is not allowed: arguments look like key=value. See --help.")
        given[key.lstrip("+")] = value
    return given


def load_settings(given: dict[str, str]) -> Settings:
    given = dict(given)
    overrides = _search_config_overrides(given.pop("search_config", _DEFAULT_SEARCH_CONFIG))
    overrides += [f"{group}={_option(group, given.pop(group))}" for group in _GROUPS if group in given]
    if "hardware" in given:
        given["hardware.card"] = given.pop("hardware")
    # With ++ no key needs a +. One that does not exist is then caught by Settings, which can name the nearest.
    overrides += [f"++{key}={_quoted(value)}" for key, value in given.items()]
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            tree = OmegaConf.to_container(compose("config", overrides), resolve=True)
    except OverrideParseException as error:
        raise InputError(f"Cannot read {error.override.lstrip('+')!r}. Write a list as [1,2,4].") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot compose the configuration: {' '.join(str(error).split())}") from None
    return validated(Settings, cast(dict[str, Any], tree))


def _search_config_overrides(chosen: str) -> list[str]:
    name, presets = chosen.lower().removesuffix(".yaml"), options("search_config")
    family, _, size = name.partition("/")
    families = sorted({preset.partition("/")[0] for preset in presets})
    if family not in families:
        known = ", ".join(families)
        raise InputError(f"search_config={chosen} names no known family.{suggestion(name, presets)} Allowed: {known}.")
    overrides = [f"search_config_value={_quoted(name)}"]
    if name in presets:
        read_yaml(presets[name])  # for its error, which is plainer than Hydra's
        return [f"search_config={_quoted(_option('search_config', name))}", *overrides]
    if (match := _SIZE.fullmatch(size)) and f"{family}/unknown_size" in presets:
        billions = float(match[1]) * _BILLIONS[match[2]]
        return [
            f"search_config={family}/unknown_size",
            f"search_config.train_settings.model_size_in_b={billions}",
            *overrides,
        ]
    own = [preset for preset in presets if preset.startswith(f"{family}/")]
    raise unknown_choice("search_config", chosen, [*own, f"or any size, as in {family}/13b"])


def _option(group: str, name: str) -> str:
    """The name as its file spells it, since Hydra minds letter case."""
    available = options(group)
    if name.lower() not in available:
        raise unknown_choice(group, name, available)
    return "/".join(available[name.lower()].with_suffix("").parts[-1 - name.count("/") :])


def _quoted(value: str) -> str:
    """Lets a path with spaces or brackets, or a list without its brackets, through Hydra's grammar unchanged."""
    if _PLAIN.fullmatch(value):
        return value
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value) + "'"
