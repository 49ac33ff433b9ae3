"""Looks up the hourly price of the job's card."""

from hpsearch.config.catalog import file_of, find_device
from hpsearch.config.files import options
from hpsearch.config.settings import Settings
from hpsearch.config.validation import unknown_choice
from hpsearch.core.hardware import Device, is_slice


def price_of(settings: Settings, device: Device, notes: list[str]) -> float | None:
    prices, card = {name.lower(): price for name, price in settings.prices.items() if price}, settings.hardware.cards[0]
    for name in prices:
        if name not in options("hardware"):
            raise unknown_choice("prices.CARD", name, list(options("hardware")))
    if card not in options("hardware"):  # the card was detected, so find the file that it matches
        found = None if is_slice(device.name) else find_device(device.name, device.memory_gb)
        card = "cpu" if device.kind == "cpu" else file_of(found) if found else "unknown_gpu"
    if prices and card not in prices:
        notes.append(f"{device.name} has no price. To see its costs, set prices.{card}.")
    return prices.get(card)
