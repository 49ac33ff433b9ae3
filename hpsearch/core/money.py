"""Units and formats for costs. Prices are in the user's own currency, so amounts have no currency symbol."""

from hpsearch.core.hardware import Device

_UNITS = {"cuda": "GPU", "cpu": "core", "tpu": "TPU core"}


def unit_of(device: Device) -> str:
    return _UNITS[device.kind]


def amount(money: float) -> str:
    return f"{money:,.0f}" if money >= 1000 else f"{money:.2f}" if money >= 0.1 else f"{money:.4f}"


def per_million_tokens(price: float | None, tokens_per_second_per_gpu: float) -> float | None:
    return price and price / 3600 / tokens_per_second_per_gpu * 1e6
