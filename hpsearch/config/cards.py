"""Maps the GPU name that a driver or a scheduler reports to the device that a search plans for."""

import re
from dataclasses import replace

from hpsearch.backends.base import OfferedGpus
from hpsearch.config.catalog import find_device, load_device
from hpsearch.core.hardware import Device, is_slice
from hpsearch.core.units import GIB

# A MIG profile: 3g.40gb is three sevenths of the GPU and 40 GB, and 1c.3g.40gb has one of those three sevenths.
_PROFILE = re.compile(r"(?<![a-z\d])(?:(?P<c>\d)c[._-]?)?(?P<g>[1-7])g[._-]?(?P<gb>\d+)g", re.IGNORECASE)
_SEVENTHS = 7
_SLICE_MEMORY = 0.95  # usable GiB for each GB in a slice's name: a 1g.5gb has 4.75
# A GPU with at most this fraction of its card's memory is a slice, since some sites name slices a100-20 or h100-47.
_LARGEST_SLICE = 0.6
_THROUGH_THE_HOST_GB_PER_S = 8
_SIZE = re.compile(r"\b(?!120|240|480)(\d{2,3}) ?GB?\b", re.IGNORECASE)  # 120, 240 and 480 are a Grace host's memory


def reported_card(name: str, memory_bytes: int) -> Device:
    """Returns a device with the driver's name and memory, and with the rates of the card's file if there is one."""
    memory_gib = memory_bytes / GIB
    if is_slice(name):
        return _slice(find_device(re.split(r"\bMIG\b", name)[0]), name, memory_gib, usable_memory=1)
    known = find_device(name, memory_gib)
    if known and not known.stored_with_reported_memory:
        return replace(known, name=name, usable_memory=memory_gib / known.memory_gb)
    return replace(known or load_device("unknown_gpu"), name=name, memory_gb=memory_gib, usable_memory=1)


def offered_card(offer: OfferedGpus, memory_gb: float | None) -> Device | None:
    """Returns the card that a scheduler offers, or None if neither it nor `memory_gb` gives the memory size."""
    if offer.memory_mib and not memory_gb and not is_slice(_spaced(offer.type)):
        name = offer.type if " " in offer.type else offer.type.replace("-", " ")  # a label has no spaces
        return reported_card(name, offer.memory_mib * 2**20)
    named = f"{offer.type} {' '.join(_relevant_features(offer))}"
    # A node's features describe all its GPUs, and may include the host's memory size.
    label = offer.type or offer.features
    if profile := _PROFILE.search(label):
        card = _card_in(_PROFILE.sub(" ", named))
        sizes = f"{profile['c']}c." * bool(profile["c"]) + f"{profile['g']}g.{profile['gb']}gb"
        name = f"{card.name.split()[0] if card else 'GPU'} MIG {sizes}"
        return _slice(card, name, float(profile["gb"]), _SLICE_MEMORY)
    stated = _SIZE.search(_spaced(offer.type))
    memory_gb = memory_gb or (float(stated[1]) if stated else None)
    card = _card_in(named)
    is_part = card and stated and float(stated[1]) <= _LARGEST_SLICE * _smallest_variant(card).memory_gb
    if is_part or is_slice(_spaced(label)):
        return _slice(None, f"MIG slice ({label})", memory_gb, _SLICE_MEMORY) if memory_gb else None
    if card:
        return with_memory(card, memory_gb)
    if not (offer.type and memory_gb):
        return None
    return replace(load_device("unknown_gpu"), name=offer.type, memory_gb=memory_gb)


def with_memory(device: Device, memory_gb: float | None) -> Device:
    """Prefers the file of the variant that is sold with that much memory, since its bandwidth differs too."""
    if memory_gb is None or memory_gb == device.memory_gb:
        return device
    variant = find_device(f"{device.name} {memory_gb:g}GB", memory_gb)
    if variant and variant.memory_gb == memory_gb:
        return variant
    return replace(device, name=f"{device.name} with {memory_gb:g} GB", memory_gb=memory_gb)


def _relevant_features(offer: OfferedGpus) -> list[str]:
    """A node's features also describe its host and its other GPUs, so they only choose among a type's variants."""
    features = offer.features.lower().split()
    if re.search(r"\d", _PROFILE.sub("", offer.type)):  # the type names a model, though perhaps an unknown one
        model = _model_in(offer.type)
        features = [feature for feature in features if model and _model_in(feature) in (None, model)]
    is_sxm = any(re.search("sxm|nvlink|nvswitch", word) for word in (offer.type.lower(), *features))
    return [word for word in features if "pcie" not in word or _model_in(word) or (word == "pcie" and not is_sxm)]


def _card_in(text: str) -> Device | None:
    return find_device(re.sub(r"\bmig\b", "", _spaced(text)))


def _model_in(text: str) -> str | None:
    return card.name.split()[0] if (card := _card_in(text)) else None


def _smallest_variant(card: Device) -> Device:
    return find_device(card.name, memory_gb=1) or card


def _spaced(text: str) -> str:
    """Splits a site's name for a GPU, such as nvidia_h100-pcie, h100nvl or a10080gb, into the words of a driver."""
    text = re.sub(r"([avh][12]00)(\d\d)(?=g|\b)", r"\1 \2", re.sub(r"[_.-]", " ", text.lower()))
    text = re.sub(r"(?<=\d00)(?=nvl|pcie|sxm|mig)", " ", text)
    return re.sub(r"(?<=[avh][12]00 )(\d\d)g?\b", r"\1GB", text)


def _slice(card: Device | None, name: str, memory_gb: float, usable_memory: float) -> Device:
    """Builds a MIG slice, with its share of the card's rates and no NVLink.

    The vendor states no peak for a slice, so it has no MFU.
    """
    card, profile = card or load_device("unknown_gpu"), _PROFILE.search(name)
    share = (int(profile["c"] or profile["g"]) if profile else 1) / _SEVENTHS
    return replace(
        card,
        name=name,
        pattern="",
        memory_gb=memory_gb,
        usable_memory=usable_memory,
        peak_tflops={precision: peak * share for precision, peak in card.peak_tflops.items()},
        peak_is_known=False,
        memory_gb_per_s=card.memory_gb_per_s * share,
        multiprocessors=max(int(card.multiprocessors * share), 1),
        link_gb_per_s=_THROUGH_THE_HOST_GB_PER_S,
        bridge_gb_per_s=None,
        domain_size=None,
        gpus_per_node=None,
    )
