"""The objective by which a search ranks layouts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpsearch.core.layout import Layout

if TYPE_CHECKING:
    from hpsearch.core.result import Result


@dataclass(frozen=True)
class Objective:
    """Minimises the step time, among the layouts whose step takes at most `max_seconds`."""

    max_seconds: float = math.inf

    def cost(self, layout: Layout, seconds: float) -> float:
        """The cost of a layout, where lower is better. It must be linear in `seconds`."""
        return seconds

    def error(self, layout: Layout, seconds: float) -> float:
        """The error in the cost that an error of `seconds` in the time causes."""
        return self.cost(layout, seconds) - self.cost(layout, 0)

    def shortfall(self, result: "Result") -> float:
        """The result's time as a fraction of the limit. Above 1, it misses the limit."""
        return result.seconds / self.max_seconds
