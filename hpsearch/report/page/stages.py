"""Each pipeline stage's time and memory, and the length of its passes, from which the browser draws a timeline."""

from collections.abc import Sequence
from typing import Any

from hpsearch.core.estimate import Time
from hpsearch.core.layout import Layout
from hpsearch.core.options import SCHEDULES
from hpsearch.core.units import GIB
from hpsearch.cost.model import CostModel
from hpsearch.report.page.rendering import rounded

_MOST_STAGES = 400  # of all layouts together, since each stage is costed afresh


def pipelines(cost: CostModel, layouts: Sequence[Layout], always: int) -> dict[int, dict[str, Any]]:
    """Describes the leading layouts that have a pipeline, by their places. The first `always` are never left out."""
    found, stages = {}, 0
    for place, layout in enumerate(layouts):
        if layout.pp > 1:
            if (stages := stages + layout.pp) > _MOST_STAGES and place >= always:
                break
            found[place] = pipeline(cost, layout)
    return found


def pipeline(cost: CostModel, layout: Layout) -> dict[str, Any]:
    micro_batches = layout.micro_batches(cost.job.global_batch_size)
    times = [cost.stage_time(layout, stage) for stage in range(layout.pp)]
    return {
        "schedule": SCHEDULES[layout.schedule],
        "micro_batches": micro_batches,
        "seconds": rounded(sum(times[0])),
        "closing": rounded(times[0].dp_traffic + times[0].optimizer),  # the same on every stage
        "stages": [
            {
                "layers": sum(layout.chunks_of(stage)),
                "time": [rounded(part, 4) for part in time],
                "memory": [rounded(part / GIB, 4) for part in cost.stage_memory(layout, stage)],
                "passes": [rounded(seconds / micro_batches) for seconds in _passes(time)],
                "chunks": _chunk_shares(cost, layout, stage),
            }
            for stage, time in enumerate(times)
        ],
    }


def _passes(time: Time) -> tuple[float, float, float]:
    """Splits a stage's work into forward passes, gradients of inputs and gradients of weights."""
    busy = sum(time) - time.bubble - time.dp_traffic - time.optimizer
    forward, weights = (busy - time.recompute) / 3, time.matmul / 3
    return forward, busy - forward - weights, weights


def _chunk_shares(cost: CostModel, layout: Layout, number: int) -> list[float]:
    """Returns each chunk's share of its stage's work."""
    pieces, stage = cost.pieces(layout), cost.stages(layout).each[number]
    seconds = [
        sum(pieces.layers[kind][at < layout.act_ckpt_layers].seconds for at, kind in enumerate(chunk))
        for chunk in stage.chunks
    ]
    seconds[0] += stage.first * pieces.embedding.seconds
    seconds[-1] += stage.last * pieces.head.seconds
    total = sum(seconds)
    return [rounded(one / total if total else 1 / len(seconds), 4) for one in seconds]
