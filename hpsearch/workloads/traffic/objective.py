"""The objective of the search under traffic."""

import math
from dataclasses import dataclass, field

from hpsearch.core.layout import Layout
from hpsearch.core.objective import Objective
from hpsearch.core.result import Result
from hpsearch.core.serving import TrafficEstimate
from hpsearch.core.traffic import Limits, Service, Traffic


@dataclass(frozen=True)
class Cheapest(Objective):
    """Within the limits, minimises GPUs for an open-loop load, and otherwise maximises tokens per GPU."""

    traffic: Traffic = field(default_factory=Traffic)
    limits: Limits = field(default_factory=Limits)

    def cost(self, layout: Layout, seconds: float) -> float:
        users = self.users(layout)
        return gpus_of(layout) * seconds / users if users else gpus_of(layout)

    def shortfall(self, result: Result) -> float:
        return self.shortfall_of(service_of(result))

    def shortfall_of(self, service: Service) -> float:
        share_used = self.limits.share_used(service)
        return share_used if service.keeps_up else max(share_used, 1 + service.overload)

    def users(self, layout: Layout) -> int | None:
        """The concurrent users of the whole deployment."""
        return self.traffic.users if self.traffic.is_given else layout.mbs * layout.dp * layout.replicas

    def users_of_replica(self, layout: Layout) -> int | None:
        users = self.users(layout)
        return users and -(-users // layout.replicas)

    def requests_per_second(self, layout: Layout, service: Service) -> float:
        """The requests per second that the whole deployment answers."""
        if users := self.users(layout):
            return users / service.latency
        traffic = self.traffic
        # Requests can arrive faster than they are answered for as long as a trace lasts.
        most = traffic.rate or len(traffic.trace) / (traffic.span + service.drain)
        return most if service.keeps_up else min(service.requests_per_second * layout.replicas, most)


def unsized(layout: Layout) -> Layout:
    """The layout without its numbers of sequences and replicas, which are sized for the traffic."""
    return layout.but(mbs=1, replicas=1)


def grid_of(layout: Layout) -> Layout:
    """The layout with only its degrees of parallelism."""
    return unsized(layout).but(batched_tokens=0)


def gpus_of(layout: Layout) -> int:
    return layout.world_size * layout.replicas


def nodes_of(layout: Layout, gpus_per_node: int) -> int:
    """The nodes that all replicas take. A replica shares a node only if it fits within it."""
    together = max(gpus_per_node // layout.world_size, 1)
    return math.ceil(layout.replicas / together) * math.ceil(layout.world_size / gpus_per_node)


def service_of(result: Result) -> Service:
    """The measured service if the result has one, and otherwise the predicted service."""
    assert isinstance(result.estimate, TrafficEstimate)
    service = result.service if result.outcome.answers else result.estimate.service
    assert service
    return service


def in_words(layout: Layout) -> str:
    """Describes a replica's parallelism, for messages."""
    degrees = {"TP": layout.tp, "PP": layout.pp, "data-parallel attention": layout.dp}
    split = " x ".join(f"{name} {size}" for name, size in degrees.items() if size > 1 or name == "TP")
    return split + f" with EP {layout.ep}" * (layout.ep > 1)
