"""Loads the cards of conf/hardware/, the trainer profiles of conf/trainer/ and the servers of conf/server/."""

import re
from functools import cache

from hpsearch.config.compose import whole_option
from hpsearch.config.files import config_folders, options, read_option
from hpsearch.config.validation import validated
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device
from hpsearch.core.profile import Profile
from hpsearch.core.recipe import Version
from hpsearch.core.serving import Server
from hpsearch.core.units import Precision


def load_device(name: str) -> Device:
    return _device(name, config_folders())


def load_profile(name: str) -> Profile:
    return _profile(name, config_folders())


def load_server(name: str) -> Server:
    return _server(name, config_folders())


def batching_servers() -> list[str]:
    """Returns the servers that have a profile for continuous batching."""
    return [name for name in _names("server") if load_server(name).batching]


@cache
def _server(name: str, folders: object) -> Server:
    content = read_option("server", name, "search_config.inference_settings.run.profile")
    return validated(Server, content, f"conf/server/{name}.yaml: ")


@cache
def _device(name: str, folders: object) -> Device:
    content = whole_option("hardware", name, "hardware", also_allowed=("auto", "local"))
    return validated(Device, content, f"conf/hardware/{name}.yaml: ")


@cache
def _profile(name: str, folders: object) -> Profile:
    return validated(Profile, whole_option("trainer", name, "engine.profile"), f"conf/trainer/{name}.yaml: ")


def find_profile(framework: str | None, version: str | None = None) -> Profile:
    """Returns the framework's newest profile that is not newer than `version`, or else the generic profile."""
    name, release = (framework or "").lower().replace("_", "-"), _release(version or "")
    profiles = [profile for profile in map(load_profile, _names("trainer")) if name in profile.frameworks]
    reached = [profile for profile in profiles if _release(profile.since) <= release]
    return max(reached, key=lambda profile: _release(profile.since), default=load_profile("generic"))


def _release(text: str) -> Version:
    return Version.of(text.removeprefix("v")) or Version(0, 0)


def find_device(reported_name: str, memory_gb: float | None = None) -> Device | None:
    """Finds the card with this name.

    Among its variants, it takes the one nearest to `memory_gb`, or else the one whose size is in the name, or else the
    largest.
    """
    if "_" in reported_name and reported_name.lower() in _names("hardware"):
        return load_device(reported_name.lower())
    devices = [load_device(name) for name in _names("hardware")]
    matches = [device for device in devices if device.is_called(reported_name)]
    named = [device for device in matches if re.search(rf"\b{device.memory_gb:g} ?GB", reported_name, re.IGNORECASE)]
    return min(
        matches if memory_gb or not named else named,
        key=lambda device: abs(device.memory_gb - (memory_gb or 1e6)),
        default=None,
    )


def file_of(device: Device) -> str:
    """Returns the value of the key `hardware` that selects this card."""
    return next(name for name in _names("hardware") if load_device(name) == device)


def _names(group: str) -> list[str]:
    return _names_in(group, config_folders())


@cache
def _names_in(group: str, folders: object) -> list[str]:
    return list(options(group))


def choose_precision(asked: Precision | None, device: Device, profile: Profile, key: str) -> Precision:
    possible = [precision for precision in profile.precisions if precision in device.peak_tflops]
    preferred: tuple[Precision, ...] = ("bf16", "fp16", "fp32")
    precision = asked or next((option for option in preferred if option in possible), "bf16")
    if precision not in possible:
        raise InputError(
            f"{key}={precision} is not allowed: {profile.name} on {device.name} supports {', '.join(possible)}."
        )
    return precision
