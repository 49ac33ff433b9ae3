"""--list: the presets and the hardware that can be named."""

from itertools import groupby
from pathlib import Path

from hpsearch.config.catalog import load_device
from hpsearch.config.files import options, use_config_dir
from hpsearch.core.fields import SIZE
from hpsearch.report.terminal import say, show_table


def run(config_dir: Path | None, config_path: Path | None) -> None:
    use_config_dir(config_dir, config_path)
    families = groupby((name.partition("/") for name in options("search_config")), key=lambda parts: parts[0])
    presets = [[family, ", ".join(sorted((parts[2] for parts in own), key=_by_size))] for family, own in families]
    show_table(["search_config=FAMILY", "/PRESET"], presets, left=2)
    say("A family that lists unknown_size also takes any size in billions of parameters, as in gpt3/13b.")
    cards = {name: load_device(name) for name in options("hardware") if name != "unknown_gpu"}
    rows = [[name, card.name, " ".join(card.peak_tflops), f"{card.memory_gb:g}"] for name, card in cards.items()]
    show_table(["hardware=", "Device", "Precisions", "GB"], rows, left=3)
    say("hardware=auto detects the card where the trials run. hardware=local also takes this machine's number of GPUs.")


def _by_size(name: str) -> tuple[float, str]:
    match = SIZE.fullmatch(name)
    return float(match[1]) if match else float("inf"), name
