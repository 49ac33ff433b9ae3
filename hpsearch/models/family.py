"""What a family of models states about itself, and how a size becomes a shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from hpsearch.core.job import ModelSpec
from hpsearch.models.architecture import Architecture

_NEAR_ENOUGH = 0.06  # sizes are round names: "7b" has 6.66 billion parameters


@dataclass(frozen=True)
class Family:
    architecture: Callable[[ModelSpec], Architecture]
    shapes: tuple[ModelSpec, ...]  # well-tried proportions, from small to large
    shape_problem: Callable[[ModelSpec], str | None] = lambda model: None  # why the built-in engine cannot build it

    def shape_of_size(self, parameters: float) -> ModelSpec:
        """The nearest well-tried shape, made deeper or shallower if its size is not near enough."""
        shape = min(self.shapes, key=lambda shape: abs(math.log(self._size(shape) / parameters)))
        size = self._size(shape)
        if abs(size / parameters - 1) <= _NEAR_ENOUGH:
            return shape
        per_layer = self._size(replace(shape, num_layers=shape.num_layers + 1)) - size
        return replace(shape, num_layers=max(1, shape.num_layers + round((parameters - size) / per_layer)))

    def _size(self, shape: ModelSpec) -> int:
        return self.architecture(shape).num_parameters


def affordable_parameters(days: float, gpus: int, tflops_per_gpu: float, tokens: float) -> float:
    """The largest model that trains in time, at 8 FLOPs per parameter and token: 6, and 2 to recompute."""
    return days * 86400 * gpus * tflops_per_gpu * 1e12 / (8 * tokens)
