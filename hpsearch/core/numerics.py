"""Settings that change what the model learns. hpsearch models and exports them, but only the user chooses them."""

import math
from dataclasses import dataclass
from typing import Literal

Fp8Recipe = Literal["delayed", "tensorwise", "blockwise"]
Width = Literal["fp32", "bf16"]
# natural and balanced differ only in the prediction. forced also makes the launch file force balanced routing.
Balance = Literal["natural", "balanced", "forced"]

_EXCESS_AT_EP_8 = 0.3  # how far the busiest rank's tokens exceed the mean; docs/models.md has the source


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """Each field is a key of train_settings. None means the trainer's default."""

    fp8_recipe: Fp8Recipe | None = None
    gradient_precision: Width | None = None  # the precision in which gradients are accumulated and reduced
    optimizer_precision: Width | None = None  # the precision of Adam's two moments
    precision_aware_optimizer: bool = False  # stores only the 16 bits of each master weight that bf16 lacks
    expert_capacity: float | None = None  # the capacity factor: each expert's tokens are dropped or padded to it

    @property
    def is_precision_aware(self) -> bool:
        return self.precision_aware_optimizer or self.optimizer_precision == "bf16"


@dataclass(frozen=True)
class Routing:
    balance: Balance = "balanced"
    imbalance: float | None = None  # the busiest EP rank's tokens over the mean, as the user measured it

    def busiest(self, ep: int) -> float:
        """The busiest rank's tokens in one layer, over the mean. The maximum of n loads grows as sqrt(log n)."""
        if self.balance != "natural":
            return 1
        return min(self.imbalance or 1 + _EXCESS_AT_EP_8 * math.sqrt(math.log(ep, 8)), ep)

    def fullest(self, ep: int) -> float:
        """Like `busiest`, over all layers of a stage. It is lower, since the busiest rank differs between layers."""
        return (1 + self.busiest(ep)) / 2
