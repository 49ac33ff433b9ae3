"""Which hardware a search is for."""

import re
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from hpsearch.config.catalog import find_device, load_device
from hpsearch.config.fields import MOST_GPUS
from hpsearch.config.settings import Settings
from hpsearch.config.validation import validated
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device, Hardware, Machine
from hpsearch.core.units import GIB, counted
from hpsearch.launchers.slurm.survey import gpu_descriptions

_ASSUMED_CARD = "a100"
_MOST_CPU_RANKS = 4
_HOST_SHARE = 0.5  # of the host's memory that CPU ranks may fill with tensors


def resolve_hardware(
    settings: Settings, machine: Machine, cluster: Cluster, typed: Collection[str], notes: list[str]
) -> tuple[Hardware, bool]:
    """With whether it is this very machine. `typed` has the keys that came from the command line."""
    train, card = settings.search_config.train_settings, settings.hardware.card
    nodes, gpus, memory_gb = max(train.num_nodes), train.gpus_per_node, train.gpu_memory_gb
    elsewhere = cluster.type == "slurm" and machine.has_slurm and not (cluster.in_allocation and machine.gpu_names)
    is_open = card == "auto" or (card == "local" and "hardware" not in typed)
    slurm = settings.cluster
    on_slurm = (
        gpu_descriptions(slurm.partition, slurm.constraint, cluster.in_allocation) if elsewhere and is_open else {}
    )
    found, there = _card_on_slurm(on_slurm, notes), max(on_slurm.values(), default=0)
    if there and card == "local" and "gpus_per_node" not in typed:
        gpus = there
    elif 0 < there < gpus:
        notes.append(f"Warning: Slurm's nodes have {counted(there, 'GPU')}, and gpus_per_node is {gpus}.")
    card = "auto" if found else card
    if card == "local":  # a preset describes a cluster, so only the command line can change what this machine is
        nodes = nodes if "num_nodes" in typed else 1
        gpus = gpus if "gpus_per_node" in typed else len(machine.gpu_names) or min(machine.cores, _MOST_CPU_RANKS)
        memory_gb = memory_gb if "gpu_memory_gb" in typed else None
    if nodes * gpus > MOST_GPUS:
        raise InputError(f"num_nodes={nodes} x gpus_per_node={gpus} is not allowed: the limit is {MOST_GPUS:,} GPUs.")

    if found:
        device = _with_memory(found, memory_gb)
    elif machine.gpu_names and (card == "local" or (card == "auto" and not elsewhere)):
        device = _own_gpu(machine, notes)
    elif card == "local":
        device = _own_cpu(machine, gpus, notes)
    elif card == "auto":
        device = _with_memory(load_device(_ASSUMED_CARD), memory_gb)
        where = f" in cluster.partition={slurm.partition} (does it exist?)" if elsewhere and slurm.partition else ""
        notes.append(f"No GPU was found{where}, so {device.name} is assumed. To plan for another card: hardware=h100.")
    else:
        device = _with_memory(load_device(card), memory_gb)
    changes: dict[str, Any] = ({"memory_gb": memory_gb} if memory_gb else {}) | (settings.hardware.model_extra or {})
    if isinstance(peaks := changes.get("peak_tflops"), dict):
        changes["peak_tflops"] = device.peak_tflops | peaks
    is_here = card == "local" and device.kind != "tpu"  # whose rates torch cannot measure
    return Hardware(validated(Device, asdict(device) | changes, "hardware."), nodes, gpus), is_here


def _card_on_slurm(descriptions: Collection[str], notes: list[str]) -> Device | None:
    # Sites write a100_80gb or nvidia_h100-pcie where drivers write spaces.
    cards = [find_device(re.sub("[_-]", " ", description)) for description in descriptions]
    names = sorted({card.name for card in cards if card})
    if len(names) > 1:
        raise InputError(
            f"Trials could land on {' or '.join(names)}, whose timings cannot be compared. "
            "Choose one kind with cluster.partition or cluster.constraint, or name it with hardware."
        )
    card = next(filter(None, cards), None)
    if card:
        notes.append(f"Slurm's GPUs are taken to be {card.name}. If they are not, set hardware or gpu_memory_gb.")
    elif descriptions:
        card = load_device(_ASSUMED_CARD)
        notes.append(f"Slurm does not name its GPUs, so {card.name} is assumed. For another card: hardware=h100.")
    return card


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
