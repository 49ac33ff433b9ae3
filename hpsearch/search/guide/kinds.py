"""The kinds of layout that no trial has timed, and what each could gain if the cost model were wrong about it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpsearch.core.knobs import KNOBS, Knob
from hpsearch.core.layout import Layout
from hpsearch.core.result import Untried

LIKELY_ENOUGH = 0.25  # the least probability of fitting for an option to be considered
# How many times faster than expected a step may be: with a kind of model parallelism that has never run, with a higher
# degree of one that has, and with any other change. The first is the generic profile's worst median (docs/accuracy.md).
_SPLIT_ERROR, _DEGREE_ERROR, _VARIANT_ERROR = 1.43, 1.12, 1.08
_SIZE_ERROR = 1.25  # the same for a larger micro-batch, when every trial had the same size


@dataclass(frozen=True)
class Kind:
    """The layouts whose knob is greater than `above`, or whose knob is off if `above` is None."""

    knob: Knob
    above: int | None

    def has(self, layout: Layout) -> bool:
        return not self.knob.is_used_by(layout) if self.above is None else self.knob.value_in(layout) > self.above

    def error(self, misjudged: float) -> float:
        if not self.knob.splits_model:
            return _SIZE_ERROR if self.knob.grows_memory else _VARIANT_ERROR
        is_new = self.above in (None, self.knob.off)
        return _SPLIT_ERROR if is_new else min(_DEGREE_ERROR * misjudged**2, _SPLIT_ERROR)

    def __str__(self) -> str:
        if self.knob.words:
            return self.knob.phrase(self.knob.off) if self.above is None else f"another setting of {self.knob.label}"
        return f"{self.knob.label} {self.knob.off if self.above is None else f'above {self.above}'}"


Untested = tuple[Kind, NDArray[np.bool_], Untried]


def _kinds(timed: Collection[Layout]) -> Iterator[Kind]:
    for knob in KNOBS.values():
        values = {knob.value_in(layout) for layout in timed}
        if knob.grows_memory and len(values) == 1:
            yield Kind(knob, max(values))
        if not knob.is_a_kind:
            continue
        if knob.off not in values:
            yield Kind(knob, None)
        if knob.splits_model or values <= {knob.off}:
            yield Kind(knob, max(values, default=knob.off))


def untested(
    layouts: Sequence[Layout], costs: NDArray[np.float64], timed: Collection[Layout], misjudged: float = 1
) -> Iterator[Untested]:
    """Yields each untimed kind of layout, with a mask of its members that could win.

    `costs` are the expected costs relative to the leader's, and are infinite for layouts that cannot run. `misjudged`
    is the factor by which the cost model misjudged the leader; the larger it is, the less the model is trusted.
    """
    for kind in _kinds(timed):
        own = np.where([kind.has(layout) for layout in layouts], costs, np.inf)
        if (least := float(own.min(initial=np.inf))) < np.inf:
            error = kind.error(misjudged)
            yield kind, own < error, Untried(str(kind), least - 1, max(1 - least / error, 0))
