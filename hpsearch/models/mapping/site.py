"""The module in which a finder looks for a block, and the result of a match."""

import re
from dataclasses import dataclass

from hpsearch.models.blocks import Block
from hpsearch.models.mapping.survey import Module, Part, Use, Weight

INDEXER = "index"  # appears in the names of the weights that select the keys of sparse attention


@dataclass(frozen=True)
class Found:
    block: Block
    weights: tuple[Weight, ...]  # the weights that the block accounts for, apart from their biases


@dataclass(frozen=True, kw_only=True)
class Site:
    part: Part
    module: Module
    weights: tuple[Weight, ...]  # the module's weights that no block accounts for yet
    length: int
    hidden: int
    has_flash_kernel: bool

    @property
    def is_layer(self) -> bool:
        return not self.module.path

    def setting(self, name: str) -> int | None:
        """Looks up a setting in the module, then in its submodules, and then in the config."""
        inside = (module for module in reversed(self.part.modules) if is_within(module.path, self.module.path))
        stated = (*(module.settings for module in inside), self.part.settings)
        return next((value for settings in stated for key, value in settings if key == name), None)

    def all(self, pattern: str = "", use: Use = "matrix") -> list[Weight]:
        """The weights whose names contain the pattern."""
        return [one for one in self.weights if one.use == use and re.search(pattern, self._name(one), re.IGNORECASE)]

    def one(self, names: str, use: Use = "matrix") -> Weight | None:
        """The least nested weight with one of these names. An indexer's are skipped, as they look like attention's."""
        named = (weight for weight in self.all(rf"(^|\.)({names})(\.linear)?$", use) if INDEXER not in weight.name)
        return min(named, key=lambda weight: weight.name.count("."), default=None)

    def has_bias(self, weight: Weight) -> bool:
        return any(other.name in (f"{weight.name}.bias", f"{weight.name}_bias") for other in self.weights)

    def _name(self, weight: Weight) -> str:
        return weight.name.removeprefix(self.module.path)


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}.")


def found(block: Block, *weights: Weight | None) -> Found:
    return Found(block, tuple(filter(None, weights)))
