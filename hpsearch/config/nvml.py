"""Asks NVML for the NVIDIA GPUs and MIG slices that CUDA would see in this process."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pynvml

from hpsearch.core.hardware import is_slice
from hpsearch.core.units import GIB

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_FIRST_DRIVER_TO_MIX = 570  # with older drivers, CUDA hides whole GPUs if there is any MIG slice


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    identifiers: tuple[str, ...] = ()  # the names that CUDA_VISIBLE_DEVICES can use for it


@dataclass(frozen=True)
class Inventory:
    gpus: list[Gpu] = field(default_factory=list)
    driver: str = ""
    problem: str = ""  # why GPUs that are there cannot be used


def visible_gpus() -> Inventory:
    try:
        pynvml.nvmlInit()
        cards = [_parts_of(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        return Inventory(problem=_selected([])[1] if error.value in _NO_DRIVER else f"NVML failed: {error}")
    (gpus, problem), driver = _selected(cards), _driver()
    if (major := driver.partition(".")[0]).isdecimal() and int(major) < _FIRST_DRIVER_TO_MIX:
        gpus = [gpu for gpu in gpus if is_slice(gpu.name)] or gpus
    return Inventory(gpus, driver, problem)


def _selected(cards: list[list[Gpu]]) -> tuple[list[Gpu], str]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES selects, and any problem with a selection of MIG slices."""
    everything = [gpu for parts in cards for gpu in parts]
    unsliced = [str(index) for index, parts in enumerate(cards) if not parts]
    no_slices = f"GPU {', '.join(unsliced)} is in MIG mode and has no slices" if unsliced else ""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return everything, "" if everything else no_slices
    chosen: list[Gpu] = []
    for entry in map(str.strip, visible.split(",")):
        if entry.isdecimal():  # a card in MIG mode then gives its first slice
            matches = cards[int(entry)][:1] if int(entry) < len(cards) else []
        else:
            matches = [gpu for gpu in everything if entry and any(name.startswith(entry) for name in gpu.identifiers)]
        if len(matches) != 1:  # CUDA stops at the first entry that names no GPU
            unlisted = f"CUDA_VISIBLE_DEVICES names {entry}, and NVML lists no such MIG slice"
            return chosen, unlisted if entry.startswith("MIG-") else no_slices if entry in unsliced else ""
        chosen += matches
    return chosen, ""


def _parts_of(index: int) -> list[Gpu]:
    """Returns the card, or its slices in MIG mode, where only root may ask for the whole card's memory."""
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    name, uuid = pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetUUID(card)
    if not _is_in_mig_mode(card):
        return [Gpu(name, pynvml.nvmlDeviceGetMemoryInfo(card).total, (uuid,))]
    slices: list[Gpu] = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError):  # the slot is empty, or its slice is another job's
            slices.append(_slice(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot), name, uuid, not slices))
    return slices


def _slice(handle: Any, card_name: str, card_uuid: str, is_first: bool) -> Gpu:
    memory, name = pynvml.nvmlDeviceGetMemoryInfo(handle).total, pynvml.nvmlDeviceGetName(handle)
    if not is_slice(name):  # older drivers give the card's name
        size = pynvml.nvmlDeviceGetAttributes(handle).gpuInstanceSliceCount
        name = f"{card_name} MIG {size}g.{math.ceil(memory / GIB)}gb"
    identifiers = [pynvml.nvmlDeviceGetUUID(handle), *[card_uuid] * is_first]
    with suppress(pynvml.NVMLError):  # the form of drivers before 470, which Slurm still writes
        instances = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        identifiers.append(f"MIG-{card_uuid}/{instances[0]}/{instances[1]}")
    return Gpu(name, memory, tuple(identifiers))


def _is_in_mig_mode(card: Any) -> bool:
    with suppress(pynvml.NVMLError):  # most cards have no such mode
        current, _pending = pynvml.nvmlDeviceGetMigMode(card)
        return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _driver() -> str:
    with suppress(pynvml.NVMLError):
        return str(pynvml.nvmlSystemGetDriverVersion())
    return ""
