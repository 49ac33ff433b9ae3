"""Zero-bubble schedules as PyTorch implements them, which defer weight gradients to fill the pipeline bubble."""

from hpsearch.core.estimate import Time
from hpsearch.core.layout import Layout
from hpsearch.core.options import DUALPIPEV


def bubble_share(layout: Layout, micro_batches: int, layer: Time) -> float:
    """The bubble as a fraction of interleaved 1F1B's. A third of the matmuls compute weight gradients, and can wait."""
    deferred = min(layer.matmul / 3 / sum(layer), 1 / 3)
    share = 1 - 2 * deferred
    if layout.schedule == DUALPIPEV:  # it splits only the last backward passes
        return share + 0.6 * (1 / 3 - deferred)
    return share + 1 / 3 if layout.is_v_shaped and micro_batches < 2 * layout.pp else share


def chunks_in_flight(layout: Layout, micro_batches: int) -> int:
    """Every stage holds as many chunks as 1F1B's first, since activations stay until weight gradients are done."""
    return min(layout.vp * layout.pp + (layout.schedule == DUALPIPEV), layout.vp * micro_batches)
