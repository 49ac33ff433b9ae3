"""Describes how a served checkpoint quantises the weights of its linear layers."""

from dataclasses import dataclass
from typing import Literal, get_args

from hpsearch.core.units import Precision

Part = Literal["attention", "mlp", "experts"]  # any token mixer counts as attention, and a shared expert as mlp
PARTS: tuple[Part, ...] = get_args(Part)


@dataclass(frozen=True, kw_only=True)
class Quantization:
    method: str
    bits: float = 0  # per weight, including its share of the scales
    parts: tuple[Part, ...] = ()  # the parts known to be quantised; empty if the format is unknown
    # The outputs and inputs of a matrix that share one scale. TP must not split such a group.
    group: tuple[int, int] = (1, 1)
    precisions: tuple[Precision, ...] = ("fp32", "fp16", "bf16")  # the activation precisions that its kernels accept
    arithmetic: Precision | None = None  # the precision of its matmuls, if the activations are quantised too
    has_fp8_cache: bool = False  # whether it asks for one, which vLLM then uses by default
