"""The deployments that could serve the traffic, each with its simulated performance."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from hpsearch.core.estimate import Time
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.quantization import Quantization
from hpsearch.core.result import Candidate
from hpsearch.core.serving import Server, TrafficEstimate, replica_of
from hpsearch.core.space import Space
from hpsearch.core.traffic import Service
from hpsearch.core.trial import Status
from hpsearch.models.quantized import group_refusal
from hpsearch.plan.base import Plan
from hpsearch.workloads.serve.plan import grids, placement_refusal
from hpsearch.workloads.traffic.objective import Cheapest, grid_of, nodes_of, unsized
from hpsearch.workloads.traffic.simulator import Simulator
from hpsearch.workloads.traffic.sizing import Sizing

_SEQUENCES = sorted({factor * 2**power for factor in (1, 2, 3, 4, 5, 6, 7) for power in range(8)} | {1024})
_TOKENS = (512, 2048, 8192, 16384)


def grid_refusal(job: Job, server: Server, grid: Layout, stored: Quantization | None) -> str | None:
    model, ranks = job.model, grid.tp * grid.dp
    if (grid.ep > 1 or grid.dp > 1) and not model.num_experts:
        return "EP and data-parallel attention need a model with experts"
    if ranks % grid.ep:
        return f"EP {grid.ep} does not divide the {ranks} ranks of a stage"
    return (
        placement_refusal(job, grid)
        or model.tp_refusal(grid.tp, server, ranks // grid.ep)
        or model.ep_refusal(grid.ep)
        or group_refusal(model, grid, stored)
    )


class TrafficPlan(Plan):
    """The candidates are the best deployment for each layout of a replica, and its nearest alternatives."""

    objective: Cheapest

    def __init__(
        self,
        job: Job,
        server: Server,
        space: Space,
        objective: Cheapest,
        stored: Quantization | None,
        most_gpus: int | None,
    ) -> None:
        super().__init__(job, server, space, objective)
        self.server, self.stored, self.traffic, self._most_gpus = server, stored, objective.traffic, most_gpus
        self.simulator = Simulator(job, server, objective, stored, self.memory_limit)

    def offers(self, layout: Layout) -> bool:
        ladders = [sequences for known, sequences in self.choices if known == unsized(layout)]
        return any(layout.mbs in sequences for sequences in ladders) and layout.replicas in self._replicas(layout)

    @cached_property
    def choices(self) -> list[tuple[Layout, Sequence[int]]]:
        """Each replica layout with which the server starts, and the values of max_num_seqs that it may have."""
        found = list[tuple[Layout, Sequence[int]]]()
        for layout in self._layouts():
            most = (
                0
                if self._refusal(layout)
                else min(self.simulator.caches(layout).most_sequences(), layout.batched_tokens)
            )
            if listed := self.space["mbs"]:
                found += [(layout, [count]) for count in listed if count <= most]
            elif most:
                counts = sorted({min(count, most) for count in _SEQUENCES})
                is_fixed = "mbs" in self.space.absent and self.traffic.is_given
                found.append((layout, counts[-1:] if is_fixed else counts))
        return found

    def sized(
        self, layout: Layout, sequences: Sequence[int], service: Callable[[Layout], Service], slowness: float = 1
    ) -> Layout:
        """The best deployment for one of the `choices`, given `service` to predict a deployment's performance."""
        sizing = Sizing(layout, sequences, self._replicas(layout), self.objective, service)
        return sizing.best(self.simulator.likely_replicas(layout.but(mbs=sequences[-1]), slowness))

    def _rows(self) -> Iterator[Candidate]:
        unfilled = set[Layout]()  # grids where no step used its whole token budget, so a larger one changes nothing
        for layout, sequences in self.choices:
            grid = grid_of(layout)
            if grid not in unfilled or {"batched_tokens", "mbs"} & set(self.space.listed):
                rows = self._rows_of(layout, sequences)
                yield from (Candidate(one, Status.OK, estimate=self.estimate(one)) for one in rows)
                unfilled |= set() if self.simulator.run(rows[0]).fills_steps else {grid}
        yield from self._refused()

    def _rows_of(self, layout: Layout, sequences: Sequence[int]) -> list[Layout]:
        """The best deployment, and those that show why: one replica fewer, or each max_num_seqs that was tried."""
        tried = dict[Layout, Service]()
        best = self.sized(layout, sequences, lambda one: tried.setdefault(one, self.simulator.service(one)))
        if not self.traffic.is_given:
            return list(dict.fromkeys([best, *tried]))
        if "replicas" in self.space.listed:
            others = [count for count in self._replicas(layout) if count != best.replicas]
        else:
            others = [best.replicas - 1] * (best.replicas > 1)
        return [best, *(layout.but(mbs=sequences[-1], replicas=count) for count in others)]

    def _refused(self) -> Iterator[Candidate]:
        for layout in self._layouts():
            if reason := self._refusal(layout):
                yield Candidate(layout, Status.INVALID, reason)
                continue
            for one in (layout.but(mbs=count) for count in self.space["mbs"] or (1,)):
                if one.mbs > one.batched_tokens:
                    yield Candidate(one, Status.INVALID, "max_num_seqs exceeds max_num_batched_tokens")
                elif one.mbs > self.simulator.caches(layout).most_sequences():
                    yield Candidate(one, Status.OOM, self.simulator.caches(layout).why_not(one.mbs), self.estimate(one))

    def _layouts(self) -> Iterator[Layout]:
        """Yields replica layouts. EP spans all ranks of a stage, and attention is then split by TP or by DP."""
        for grid in self._grids():
            for tokens in self.space.listed.get("batched_tokens") or _TOKENS:
                yield grid.but(batched_tokens=tokens)
                if self._refusal(grid):
                    break

    def _grids(self) -> Iterator[Layout]:
        listed = self.space["ep"]
        if 1 in (listed or (1,)):
            yield from grids(self.job, self.server, self.space)
        if not (self.job.model.num_experts or listed):
            return
        for stage in grids(self.job, self.server, self.space.listing(tp=listed)):
            if (ep := stage.tp) > 1:
                splits = self.space["tp"] or ((1, ep) if stage.pp == 1 else (ep,))
                yield from (stage.but(tp=tp, dp=max(ep // tp, 1), ep=ep) for tp in splits)

    def _refusal(self, layout: Layout) -> str | None:
        if layout.ep not in (1, layout.tp * layout.dp):
            return f"EP {layout.ep} is not a multiple of TP {layout.tp}, and EP must span all ranks of a stage"
        if not self._replicas(layout):
            fewest = min(self.space.listed.get("replicas") or (1,))
            gpus = layout.world_size * fewest
            if self._most_gpus and gpus > self._most_gpus:
                return f"it needs {gpus:,} GPUs, but num_nodes gives only {self._most_gpus:,}"
            if fewest > self._most_replicas(layout):
                return "its replicas do not fit on the nodes of num_nodes without sharing some"
            return "some of its replicas would get no request"
        return grid_refusal(self.job, self.server, layout, self.stored) or self.space.refusal(
            replica_of(self.job, layout), layout
        )

    def _replicas(self, layout: Layout) -> Sequence[int]:
        traffic, most = self.traffic, self._most_replicas(layout)
        most = min(most, traffic.users or len(traffic.trace) or most)
        if listed := self.space.listed.get("replicas"):
            return [count for count in sorted(listed) if count <= most]
        return range(1, (most if traffic.is_given else min(most, 1)) + 1)

    def _most_replicas(self, layout: Layout) -> int:
        if not self._most_gpus:
            return MOST_GPUS // layout.world_size
        each = min(self.job.hardware.gpus_per_node, self._most_gpus)
        counts, nodes = range(1, self._most_gpus + 1), self._most_gpus // each
        return bisect_right(counts, nodes, key=lambda count: nodes_of(layout.but(replicas=count), each))

    def _estimate(self, layout: Layout) -> TrafficEstimate:
        caches = self.simulator.caches(layout)
        estimate = TrafficEstimate(Time(), *caches.memory(layout.mbs), None, admitted=caches.most_sequences())
        if layout.mbs > estimate.admitted:
            return estimate
        service, preemptions, _ = self.simulator.run(layout)
        load = self.simulator.load(layout, of_trial=True)
        return replace(
            estimate,
            service=service,
            preemptions=preemptions,
            cache_bytes=caches.free_bytes(layout.mbs)[estimate.fullest_stage],
            trial=load,
            trial_seconds=max(
                load.requests[-1].arrival + service.latency, len(load.requests) / service.requests_per_second
            ),
        )
