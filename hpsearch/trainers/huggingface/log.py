"""Reads a log of transformers' Trainer. Only its progress bar has step times. Its batch is logged at level info."""

import re
import statistics
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.log import Log, ends_out_of_memory
from hpsearch.core.units import GIB

RATE = r"(?:(?P<seconds>[\d.]+)s/it|(?P<steps_per_second>[\d.]+)it/s)"
RESERVED = r"device_(?:mem_)?reserved ?\([Gg]i[Bb]\)': '?(?P<reserved_gib>[\d.]+)"  # Axolotl logs this
_START = "***** Running training *****"
# Other progress bars have a title that ends in a colon. So does srun's line label, but that is a number.
_BAR = re.compile(rf"(?P<title>[^\W\d][^:]*: +)?\d+%\|[^|]*\| *(?P<step>\d+)/(?P<total>\d+) \[[^,\]]*, +(?:{RATE}|\?)")
_COUNTS = {
    "micro_batch": r"Instantaneous batch size per device",
    "accumulation": r"Gradient Accumulation steps",
    "batch": r"Total train batch size \(.*\)",
    "steps": r"Total optimization steps",
}
_WHOLE_RUN = re.compile(r"train_steps_per_second'?\s*[:=] *'?([\d.]+)")


def read_log(path: Path, lines: list[str]) -> Log:
    """Reads the last run in the log. The options of the result are `micro_batch` and `accumulation`."""
    lines = lines[max((at for at, line in enumerate(lines) if _START in line), default=0) :]
    text = "\n".join(lines)
    found = {name: re.search(rf"{label} = ([1-9][\d,]*)", text) for name, label in _COUNTS.items()}
    counts = {name: int(match[1].replace(",", "")) for name, match in found.items() if match}
    bars = [(at, bar) for at, line in enumerate(lines) if "%|" in line and (bar := _BAR.search(line[-300:]))]
    bars = [(at, bar) for at, bar in bars if not bar["title"]]
    # Other bars are for evaluations or the script's own work. The Trainer's bar is the one on show when it logs a loss.
    first_loss = next((at for at, line in enumerate(lines) if "{'loss'" in line), -1)
    shown = [bar for at, bar in bars if at <= first_loss][-1:] or [bar for _, bar in bars]
    longest = max(shown, key=lambda bar: int(bar["step"]) * _seconds(bar), default=None)
    total = counts.get("steps") or (int(longest["total"]) if longest else 0)
    bars = [(at, bar) for at, bar in bars if int(bar["total"]) == total]
    rates = {int(bar["step"]): seconds for _, bar in bars if (seconds := _seconds(bar)) and int(bar["step"]) > 1}
    times = list(rates.values())[len(rates) // 2 :]  # the rate is smoothed, so early values include the first step
    # The value has only three decimals.
    if not times and (whole := _WHOLE_RUN.search(text)) and float(whole[1]) >= 0.02:
        times = [1 / float(whole[1])]
    ran_out = ends_out_of_memory(lines[bars[-1][0] if bars else 0 :])
    if not (times or bars or counts or ran_out):
        raise InputError(
            f"from_log={path} has no progress bar from the Trainer. Include standard error in the log: the bar is "
            "printed there, unless disable_tqdm is on."
        )
    each = counts.get("micro_batch", 0) * counts.get("accumulation", 0)
    return Log(
        path=path,
        options={name: str(counts[name]) for name in ("micro_batch", "accumulation") if each},
        world_size=(counts.get("batch", 0) // each or None) if each else None,
        seconds=statistics.median(times) if times else None,  # the median, since saving and evaluating slow some steps
        steps=len(times),
        reserved_bytes=max(map(float, re.findall(RESERVED, text)), default=0) * GIB or None,
        ran_out_of_memory=ran_out,
    )


def _seconds(bar: re.Match[str]) -> float:
    per_second = float(bar["steps_per_second"] or 0)
    return 1 / per_second if per_second else float(bar["seconds"] or 0)
