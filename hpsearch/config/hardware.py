"""Decides which card, nodes and GPUs a search is for."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from hpsearch.backends.base import Backend, OfferedGpus
from hpsearch.config.cards import offered_card, reported_card, with_memory
from hpsearch.config.catalog import load_device
from hpsearch.config.racks import notes_on_racks
from hpsearch.config.settings import Settings
from hpsearch.config.validation import validated
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device, Hardware, Machine, is_slice
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.units import GIB, counted

_ASSUMED_CARD = "a100"
_MOST_CPU_RANKS = 4
_USUAL_GPUS_PER_NODE = 8  # the key's default
_HOST_SHARE = 0.5  # the fraction of the host's memory that CPU ranks may fill with tensors
_TRAIN = "search_config.train_settings."


def resolve_hardware(
    settings: Settings, machine: Machine, backend: Backend, typed: Collection[str], notes: list[str]
) -> tuple[Hardware, bool]:
    """Returns the hardware, and whether it is this machine. `typed` holds the keys from the command line."""
    train, card = settings.search_config.train_settings, settings.hardware.cards[0]
    if settings.hardware.cards[1:] and settings.action != "plan":
        raise InputError(f"hardware={settings.hardware.card} is not allowed: only action=plan takes a list.")
    nodes, gpus, memory_gb = max(train.num_nodes), train.gpus_per_node, train.gpu_memory_gb
    changes: dict[str, Any] = dict(settings.hardware.model_extra or {})
    elsewhere = backend.name in machine.backends and not (backend.includes_this_machine and machine.gpu_names)
    is_open = card == "auto" or (card == "local" and "hardware" not in typed)
    offered = backend.offered_gpus() if elsewhere and is_open else []
    there = max((offer.gpus for offer in offered), default=0)
    follows_machine = card == "local" and "gpus_per_node" not in typed
    if there and follows_machine:
        gpus = there
    card = "auto" if offered else card
    if card == "local":  # a preset describes a cluster, so only the command line may resize this machine
        nodes = nodes if "num_nodes" in typed else 1
        gpus = gpus if "gpus_per_node" in typed else len(machine.gpu_names) or min(machine.cores, _MOST_CPU_RANKS)
        memory_gb = memory_gb if "gpu_memory_gb" in typed else None

    shape = backend.shape
    if shape.nodes and not settings.is_stated(f"{_TRAIN}num_nodes"):
        nodes = shape.nodes
    if shape.gpus_per_node and not settings.is_stated(f"{_TRAIN}gpus_per_node"):
        gpus, typed, follows_machine = shape.gpus_per_node, {*typed, "gpus_per_node"}, False

    refusal = problem = ""  # a refusal stops every action, and a problem stops only trials
    if card == "auto" and elsewhere:
        found, refusal = _card_among(backend, offered, memory_gb, notes)
        why = _why_unknown(backend, offered)
        device = found or replace(_assumed_card(why, memory_gb, notes), peak_is_known=False)
        if not (found or memory_gb or "memory_gb" in changes):
            problem = (
                f"{why}, and no trial is timed under a guessed memory limit. "
                f"Set hardware to the card, or set {_TRAIN}gpu_memory_gb."
            )
    elif card in ("auto", "local") and machine.gpu_names:
        device = own_gpu(machine, notes)
    elif card in ("auto", "local"):
        device = (
            own_cpu(machine, gpus, notes) if card == "local" else _assumed_card("No GPU was found", memory_gb, notes)
        )
        if is_slice(machine.gpu_problem):
            refusal = f"{machine.gpu_problem}. Choose a slice that `nvidia-smi -L` lists, or name a card with hardware."
        elif machine.gpu_problem:
            notes.append(f"Warning: {machine.gpu_problem}, so this machine's GPUs are not used.")
    else:
        device = with_memory(load_device(card), memory_gb)

    if card != "local" and not (there and follows_machine) and "gpus_per_node" not in typed:
        gpus = _node_size(_with_overrides(device, changes, gpus), nodes, gpus, notes)
    if nodes * gpus > MOST_GPUS:
        raise InputError(f"num_nodes={nodes} x gpus_per_node={gpus} is not allowed: the limit is {MOST_GPUS:,} GPUs.")
    if 0 < there < gpus:
        notes.append(f"Warning: {backend.name}'s nodes have {counted(there, 'GPU')}, and gpus_per_node is {gpus}.")
    if is_slice(device.name) and follows_machine and gpus > 1:
        notes.append(f"Only one of the {gpus} MIG slices is used, since NCCL does not work on slices.")
        gpus = 1
    if is_slice(device.name) and nodes * gpus > 1:
        refusal = refusal or (
            f"{device.name} is a MIG slice. NCCL does not work on slices, so {nodes * gpus} of them cannot train "
            f"together. Use whole GPUs, and name their card with hardware; or use one slice, with {_TRAIN}num_nodes=1 "
            "and gpus_per_node=1."
        )
    if refusal and settings.action != "doctor":  # the doctor reports it as one of its findings
        raise InputError(refusal)
    device = _with_overrides(device, ({"memory_gb": memory_gb} if memory_gb else {}) | changes, gpus)
    is_here = card == "local" and device.kind != "tpu"  # torch cannot measure a TPU's rates
    hardware = Hardware(device, nodes, gpus, refusal or problem)
    if len(train.num_nodes) == 1:  # with several node counts, the notes would differ for each
        notes += notes_on_racks(hardware)
    backend.place(hardware, backend.name in machine.backends, notes)
    return hardware, is_here


def _node_size(device: Device, nodes: int, gpus: int, notes: list[str]) -> int:
    """Returns the GPUs per node. A card whose nodes come in one size replaces the default of 8."""
    if gpus != _USUAL_GPUS_PER_NODE or device.gpus_per_node in (None, gpus):
        return gpus
    size = device.gpus_per_node or gpus
    same = f" For {nodes * gpus} GPUs, set num_nodes={nodes * gpus // size}." if nodes * gpus % size == 0 else ""
    notes.append(
        f"A node of {device.name} has {counted(size, 'GPU')}, so num_nodes={nodes} gives {nodes * size}.{same} "
        f"If your nodes have {gpus} GPUs, set hardware.gpus_per_node={gpus}."
    )
    return size


def own_gpu(machine: Machine, notes: list[str]) -> Device:
    device = reported_card(machine.gpu_names[0], machine.gpu_memory_bytes)
    if not device.peak_is_known:
        lack = (
            f"{device.name} is a MIG slice"
            if is_slice(device.name)
            else f"conf/hardware/ has no file for {device.name}"
        )
        notes.append(f"{lack}, so predictions are rough and MFU is left empty.")
    return device


def own_cpu(machine: Machine, ranks: int, notes: list[str]) -> Device:
    if ranks > machine.cores:
        notes.append(f"{ranks} ranks share {counted(machine.cores, 'core')}, so their timings disturb each other.")
    memory_gib = round(machine.host_memory_bytes / GIB) * _HOST_SHARE / ranks
    return replace(load_device("cpu"), name=f"CPU ({machine.cpu_name})", memory_gb=max(memory_gib, 0.1))


def _card_among(
    backend: Backend, offered: Sequence[OfferedGpus], memory_gb: float | None, notes: list[str]
) -> tuple[Device | None, str]:
    """Returns the cluster's card, and an error message if it has several kinds.

    A node that names no GPU type is assumed to be like the others.
    """
    cards = {offer: offered_card(offer, memory_gb) for offer in offered}
    names = sorted({card.name if card else offer.type for offer, card in cards.items()} - {""})
    card = next(filter(None, cards.values()), None)
    if len(names) > 1:
        return card, (
            f"Trials could land on {' or '.join(names)}, whose timings cannot be compared. "
            f"{backend.advice.one_kind_of_gpu}, "
            "or name it with hardware."
        )
    if card:
        rough = "" if card.peak_is_known else " Predictions for them are rough, and MFU is left empty."
        notes.append(
            f"{backend.name}'s GPUs are taken to be {card.name}. If they are not, set hardware or gpu_memory_gb.{rough}"
        )
    return card, ""


def _why_unknown(backend: Backend, offered: Sequence[OfferedGpus]) -> str:
    if types := sorted({offer.type for offer in offered} - {""}):
        kind = (
            "MIG slices of no stated size" if any("mig" in name.lower() for name in types) else "not in conf/hardware/"
        )
        return f"{backend.name}'s GPUs ({', '.join(types)}) are {kind}"
    if offered:
        return f"{backend.name} does not name its GPUs"
    return backend.no_gpu_found


def _assumed_card(why: str, memory_gb: float | None, notes: list[str]) -> Device:
    device = with_memory(load_device(_ASSUMED_CARD), memory_gb)
    notes.append(f"{why}, so {device.name} is assumed. To plan for another card: hardware=h100.")
    return device


def _with_overrides(device: Device, changes: dict[str, Any], gpus_per_node: int) -> Device:
    """Applies the user's `hardware.*` values, and adjusts the links to the number of GPUs used on a node."""
    if isinstance(peaks := changes.get("peak_tflops"), dict):
        changes = changes | {"peak_tflops": device.peak_tflops | peaks}
    device = validated(Device, asdict(device) | changes, "hardware.")
    if device.domain_size and gpus_per_node < (device.gpus_per_node or 0) and "domain_size" not in changes:
        nodes = max(device.domain_size // (device.gpus_per_node or 1), 1)  # the rack keeps its number of nodes
        device = replace(device, domain_size=nodes * gpus_per_node)
    if gpus_per_node > device.bridge_size:
        return device
    link = device.link_gb_per_s if "link_gb_per_s" in changes else device.link_among(gpus_per_node)
    return replace(device, link_gb_per_s=link, bridge_gb_per_s=None)  # the bridge is then the node's only link
