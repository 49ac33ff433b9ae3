"""Sizes and number formats."""

import math
import re
from functools import lru_cache
from typing import Literal

GIB = 2**30

Precision = Literal["fp32", "fp16", "bf16", "fp8", "mxfp8", "nvfp4"]

# These precisions quantise only the inputs of linear layers, to this many bytes with scales. The rest is in bf16.
QUANTIZED_BYTES: dict[Precision, float] = {"fp8": 1, "mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16}
ELEMENT_BYTES: dict[Precision, int] = {"fp32": 4, "fp16": 2, "bf16": 2, **dict.fromkeys(QUANTIZED_BYTES, 2)}
DTYPE_NAMES: dict[Precision, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # torch's


def unquantized(precision: Precision) -> Precision:
    return "bf16" if precision in QUANTIZED_BYTES else precision


def in_gib(size: float | None) -> float | None:
    return None if size is None else size / GIB


def in_ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def readable(size: float) -> str:
    """Formats a size in bytes for a message."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


@lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def in_seconds(duration: str) -> float:
    """Parses Slurm's minutes[:seconds], hours:minutes:seconds or days-hours[:minutes[:seconds]].

    UNLIMITED and INVALID give 0.
    """
    parts = re.findall(r"\d+", duration)
    units = (86400, 3600, 60, 1)[0 if "-" in duration else 1 if len(parts) == 3 else 2 :]
    return sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
