"""Which hardware a search is for."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from hpsearch.config.catalog import find_device, load_device
from hpsearch.config.files import validated
from hpsearch.config.settings import MOST_GPUS, Settings
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device, Hardware, Machine
from hpsearch.core.units import GIB, counted

_ASSUMED_CARD = "a100"
_MOST_CPU_RANKS = 4
_HOST_SHARE = 0.5  # of the host's memory that CPU ranks may fill with tensors


def resolve_hardware(settings: Settings, machine: Machine, typed: Collection[str], notes: list[str]) -> Hardware:
    """`typed` has the train_settings keys that came from the command line."""
    train, card = settings.search_config.train_settings, settings.hardware.card
    nodes, gpus, memory_gb = max(train.num_nodes), train.gpus_per_node, train.gpu_memory_gb
    if card == "local":  # a preset describes a cluster, so only the command line can change what this machine is
        nodes = nodes if "num_nodes" in typed else 1
        gpus = gpus if "gpus_per_node" in typed else len(machine.gpu_names) or min(machine.cores, _MOST_CPU_RANKS)
        memory_gb = memory_gb if "gpu_memory_gb" in typed else None
    if nodes * gpus > MOST_GPUS:
        raise InputError(f"num_nodes={nodes} x gpus_per_node={gpus} is not allowed: the limit is {MOST_GPUS:,} GPUs.")

    if card in ("auto", "local") and machine.gpu_names:
        device = _own_gpu(machine, notes)
    elif card == "local":
        device = _own_cpu(machine, gpus, notes)
    elif card == "auto":
        device = _with_memory(load_device(_ASSUMED_CARD), memory_gb)
        notes.append(f"No GPU was found, so {device.name} is assumed. To plan for another card: hardware=h100.")
    else:
        device = _with_memory(load_device(card), memory_gb)
    changes: dict[str, Any] = ({"memory_gb": memory_gb} if memory_gb else {}) | (settings.hardware.model_extra or {})
    if isinstance(peaks := changes.get("peak_tflops"), dict):
        changes["peak_tflops"] = device.peak_tflops | peaks
    return Hardware(validated(Device, asdict(device) | changes, "hardware."), nodes, gpus)


def _with_memory(device: Device, memory_gb: float | None) -> Device:
    """A card that is sold with that much memory has a file of its own, since its bandwidth differs too."""
    if memory_gb is None or memory_gb == device.memory_gb:
        return device
    variant = find_device(device.name, memory_gb)
    return (
        variant
        if variant and variant.memory_gb == memory_gb
        else replace(device, name=f"{device.name} with {memory_gb:g} GB")
    )


def _own_gpu(machine: Machine, notes: list[str]) -> Device:
    name, memory_gib = machine.gpu_names[0], machine.gpu_memory_bytes / GIB
    if known := find_device(name, memory_gib):
        return replace(known, name=name, usable_memory=memory_gib / known.memory_gb)
    notes.append(f"conf/hardware/ has no file for {name}, so predictions are rough and MFU is left empty.")
    return replace(load_device("unknown_gpu"), name=name, memory_gb=memory_gib, usable_memory=1)


def _own_cpu(machine: Machine, ranks: int, notes: list[str]) -> Device:
    if ranks > machine.cores:
        notes.append(f"{ranks} ranks share {counted(machine.cores, 'core')}, so their timings disturb each other.")
    memory_gib = round(machine.host_memory_bytes / GIB) * _HOST_SHARE / ranks
    return replace(load_device("cpu"), name=f"CPU ({machine.cpu_name})", memory_gb=max(memory_gib, 0.1))
