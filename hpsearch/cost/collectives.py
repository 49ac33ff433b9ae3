"""Estimates communication time from the ranks' placement and the size of their messages."""

import math
from functools import lru_cache

from hpsearch.core.hardware import Hardware, Tier
from hpsearch.core.operations import Collective, Dispatch
from hpsearch.core.profile import Profile

_PIPELINE_FILL = 0.7  # matches published all-reduces from 1 MiB to 1 GiB on H200 and B200


class Fabric:
    """A group communicates over the innermost tier that contains it, or the network if it spans scale-up domains."""

    def __init__(self, hardware: Hardware, profile: Profile) -> None:
        *self._bridges, self._domain, self._network = hardware.tiers
        # In bytes per second. Ranks that share a network card send at the same time, so each gets an equal share.
        self._network_per_rank = self._network.bytes_per_s * profile.network_speed / self._network.shared_by
        self._device, self._is_gloo = hardware.device, hardware.device.kind == "cpu"
        self.collective = lru_cache(maxsize=4096)(self._collective)  # a plan's layouts repeat the same few

    def _collective(self, kind: Collective, size: float, ranks: int, stride: int, messages: float = 1) -> float:
        """Seconds for a tensor of `size` bytes, among `ranks` ranks that lie `stride` apart."""
        if ranks == 1:
            return 0.0
        if self._is_gloo and kind == "reduce_scatter":
            kind = "all_reduce"  # gloo implements it this way
        together, link = self._ranks_per_domain(ranks, stride), self._link(ranks * stride)
        if kind == "all_to_all":
            return self._all_to_all(size, ranks, together, link)
        domains = math.ceil(ranks / together)
        # A ring passes every byte over every link. With one ring for each rank in a domain, all its NICs are used.
        seconds = size * (ranks - 1) / ranks / link.among(together)
        if domains > 1:
            parts = domains if kind == "all_reduce" else ranks  # a tree reduces locally first
            seconds = max(seconds, size * ((parts - 1) / parts) / (together * self._network_per_rank))
        # Between domains NCCL turns to a tree for all-reduce, but has only the ring for the others.
        hops = math.log2(domains) if kind == "all_reduce" else domains - 1
        latency = ((together - 1) * link.latency_us + hops * self._network.latency_us) * 1e-6
        latency *= messages
        # Messages of middling size are too short to keep every link busy at once.
        filling = _PIPELINE_FILL * math.sqrt(seconds * latency)
        return (seconds + latency + filling) * (2 if kind == "all_reduce" else 1)

    def send(self, size: float, ranks: int, stride: int) -> float:
        """The seconds to send to a neighbour in a chain of `ranks` ranks, over the chain's slowest link."""
        if self._ranks_per_domain(ranks, stride) == ranks:
            link = self._link(ranks * stride)
            return link.latency_us * 1e-6 + size / link.among(2)
        return self._network.latency_us * 1e-6 + size / self._network_per_rank

    def dispatch(self, tokens: Dispatch, ranks: int, stride: int, is_flex: bool) -> float:
        """The seconds to send tokens to their experts. DeepEP and HybridEP send a token once per domain and rank."""
        if ranks == 1:
            return 0.0
        together, link = self._ranks_per_domain(ranks, stride), self._link(ranks * stride)
        if not is_flex:
            return self._all_to_all(tokens.size * tokens.copies, ranks, together, link)

        def reached(places: float) -> float:
            """How many of `places` destinations a token is expected to reach, apart from its own."""
            open_to_it = max(places * tokens.reach, 1)
            return float(open_to_it * (1 - (1 - 1 / open_to_it) ** tokens.copies) * (1 - 1 / places))

        near = reached(ranks) / link.among(together) / self._device.flex_efficiency * (together > 1)
        far = reached(ranks / together) / self._network_per_rank
        latency = 2 * (link.latency_us + self._network.latency_us * (ranks > together)) * 1e-6  # counts, then tokens
        return tokens.size * max(near, far) + latency

    def _all_to_all(self, size: float, ranks: int, together: int, link: Tier) -> float:
        """Each rank sends an equal share of its `size` bytes directly to every other rank, over both kinds of link."""
        near, far = together - 1, ranks - together
        nearby = link.among(together) * self._device.all_to_all_efficiency
        seconds = size / ranks * max(near / nearby, far / self._network_per_rank)
        latency = (near * link.latency_us + math.ceil(far / together) * self._network.latency_us) * 1e-6
        return seconds + latency + _PIPELINE_FILL * math.sqrt(seconds * latency)

    def _link(self, span: int) -> Tier:
        """The tier that a group of `span` neighbouring GPUs uses within a scale-up domain."""
        for bridge in self._bridges:
            if span <= bridge.size:
                return bridge
        return self._domain

    def _ranks_per_domain(self, ranks: int, stride: int) -> int:
        """How many members of a group share a domain. Groups that do not tile a domain straddle two."""
        gpus = self._domain.size
        # `CostModel.reuse` relies on the network's size counting only through this comparison.
        if self._network.size <= gpus or gpus % (ranks * stride) == 0:
            return ranks
        return max(1, min(gpus // stride, math.ceil(ranks / 2)))
