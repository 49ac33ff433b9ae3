"""Describes the type of each layer as a rule that works for any number of layers."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, cycle, islice

_LONGEST_PERIOD = 64


@dataclass(frozen=True, kw_only=True)
class Pattern:
    first: tuple[str, ...] = ()
    repeated: tuple[str, ...]  # repeats after `first`
    listed: int = 0  # the number of layers in the config that it came from

    def spelled_out(self, layers: int) -> tuple[str, ...]:
        return tuple(islice(chain(self.first, cycle(self.repeated)), layers))

    def except_at(self, layers: Collection[int], name: str, depth: int) -> "Pattern":
        """A pattern in which `layers` have the type `name` instead."""
        usual, changed = self.spelled_out(depth), set(layers)
        names = tuple(name if layer in changed else one for layer, one in enumerate(usual))
        return self if names == usual else self.found_in(names)

    @classmethod
    def found_in(cls, names: tuple[str, ...]) -> "Pattern":
        """The shortest rule that gives these names. If their end has no period, the whole list repeats."""
        rules = [(0, len(names))]
        for period in range(1, min(len(names) // 2, _LONGEST_PERIOD) + 1):
            breaks = (at + 1 for at in reversed(range(len(names) - period)) if names[at] != names[at + period])
            if (start := next(breaks, 0)) + 2 * period <= len(names):
                rules.append((start, period))
        start, period = min(rules, key=sum)
        return cls(first=names[:start], repeated=names[start : start + period], listed=len(names))
