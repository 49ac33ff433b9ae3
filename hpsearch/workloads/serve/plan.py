"""The layouts for serving a model from one replica, each with its estimate."""

import math
from collections.abc import Iterator
from dataclasses import replace

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.objective import Objective
from hpsearch.core.quantization import Quantization
from hpsearch.core.result import Candidate
from hpsearch.core.serving import Server, ServingEstimate, per_gpu, replica_of
from hpsearch.core.space import Space
from hpsearch.core.trial import Status
from hpsearch.core.units import divisors
from hpsearch.cost.stages import cut_stages
from hpsearch.models.quantized import group_refusal, model_bytes
from hpsearch.models.transformer import shape_of
from hpsearch.plan.base import Plan
from hpsearch.plan.rules import grid_refusal
from hpsearch.workloads.serve.cost import estimate_batch

_BATCHES = sorted({*(2**power for power in range(11)), *(3 * 2**power for power in range(9))})  # 1, 2, 3, 4, 6 ... 1024
_ROOM_FOR_WEIGHTS = (1, 1.25, 1.5, 2)  # a replica is never given more than twice the memory of its weights


class Throughput(Objective):
    """Maximises the samples per second per GPU."""

    def cost(self, layout: Layout, seconds: float) -> float:
        return 1 / per_gpu(layout, seconds) if seconds else 0


class ServingPlan(Plan):
    def __init__(
        self, job: Job, server: Server, space: Space, max_latency: float = math.inf, stored: Quantization | None = None
    ) -> None:
        super().__init__(job, server, space, Throughput(max_latency))
        assert job.generation
        self.server, self.generation, self.stored = server, job.generation, stored
        self.valid = dict.fromkeys(row.layout for row in self.candidates if row.estimate)

    def offers(self, layout: Layout) -> bool:
        return layout in self.valid

    def nodes_that_fit(self) -> int | None:
        """A larger node count with which the model fits, if the weights alone are too large for the job's nodes."""
        hardware = self.job.hardware
        filled = model_bytes(self.job, self.stored) / (hardware.gpus_per_node * hardware.device.memory_bytes)
        if hardware.device.kind != "cuda" or filled <= hardware.num_nodes:
            return None
        space = self.space.listing(mbs=self.space["mbs"] or (1,))
        for nodes in sorted({math.ceil(filled * room) for room in _ROOM_FOR_WEIGHTS}):
            if ServingPlan(self.job.on_nodes(nodes), self.server, space, stored=self.stored).fitting:
                return nodes
        return None

    def _estimate(self, layout: Layout) -> ServingEstimate:
        return estimate_batch(self.job, self.server, self.generation, layout, self.stored)

    def _rows(self) -> Iterator[Candidate]:
        return (row for grid in grids(self.job, self.server, self.space) for row in self._batches(grid))

    def _batches(self, grid: Layout) -> Iterator[Candidate]:
        """Yields a candidate for each batch size. Under auto, it stops at the first that does not fit."""
        reason = self._refusal(grid)
        for batch in self.space["mbs"] or _BATCHES:
            layout = replace(grid, mbs=batch)
            candidate = Candidate(layout, Status.INVALID, reason) if reason else self._judge(layout)
            yield candidate
            if candidate.status is not Status.OK and not self.space["mbs"]:
                return

    def _refusal(self, grid: Layout) -> str | None:
        if reason := placement_refusal(self.job, grid):
            return reason
        model, replica = self.job.model, replica_of(self.job, grid)
        # Training splits sequences over TP ranks, but inference does not, so short sequences must not be rejected.
        long_enough = shape_of(model).with_length(model.vocab_size, model.vocab_size).build()
        return (
            grid_refusal(replace(replica, model=long_enough), self.server, grid)
            or group_refusal(model, grid, self.stored)
            or self.space.refusal(replica, grid)
        )


def grids(job: Job, server: Server, space: Space) -> Iterator[Layout]:
    """Yields each TP and PP. Under auto, a replica's size divides a node evenly, or is a whole number of nodes."""
    hardware = job.hardware
    sizes = [
        *divisors(hardware.gpus_per_node),
        *(n * hardware.gpus_per_node for n in range(2, hardware.num_nodes + 1)),
    ]
    for tp in space["tp"] or sizes:
        for pp in space["pp"] or [size // tp for size in sizes if size % tp == 0] or [1]:
            if space["tp"] or tp == 1 or tp * pp <= hardware.world_size:
                yield Layout(tp=tp, pp=pp, stage_layers=cut_stages(job.model, server, pp))


def placement_refusal(job: Job, grid: Layout) -> str | None:
    hardware, ranks = job.hardware, grid.world_size
    size = f"TP x PP{' x DP' * (grid.dp > 1)} = {ranks}"
    if ranks > hardware.world_size:
        return f"{size} is more than the job's {hardware.world_size} GPUs"
    if ranks % (nodes := math.ceil(ranks / hardware.gpus_per_node)):
        return f"{size} cannot be spread evenly over {nodes} nodes"
    if grid.pp > job.model.total_layers:
        return f"PP {grid.pp} leaves a stage without a layer, since the model has only {job.model.total_layers}"
    return None
