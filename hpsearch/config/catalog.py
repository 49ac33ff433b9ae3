"""The devices of conf/hardware/ and the trainers of conf/trainer/."""

import re
from functools import cache

from hpsearch.config.files import options, read_option, validated
from hpsearch.core.hardware import Device
from hpsearch.core.trainer import Trainer


@cache
def load_device(name: str) -> Device:
    content = read_option("hardware", name, "hardware", also_allowed=("auto", "local"))
    return validated(Device, content, f"conf/hardware/{name}.yaml: ")


@cache
def load_trainer(name: str) -> Trainer:
    return validated(Trainer, read_option("trainer", name, "engine.profile"), f"conf/trainer/{name}.yaml: ")


def find_device(reported_name: str, memory_gb: float | None = None) -> Device | None:
    """The card that a driver or a table calls so. Of its variants, the nearest in memory, or else the largest."""
    devices = [load_device(name) for name in options("hardware")]
    matches = [device for device in devices if device.pattern and re.search(device.pattern, reported_name, re.I)]
    return min(matches, key=lambda device: abs(device.memory_gb - (memory_gb or 1e6)), default=None)
