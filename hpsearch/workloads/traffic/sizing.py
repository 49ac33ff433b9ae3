"""For one layout of a replica, finds the fewest replicas that meet the limits, and the most sequences."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hpsearch.core.layout import Layout
from hpsearch.core.traffic import Service
from hpsearch.workloads.traffic.objective import Cheapest

_WORTH_DOUBLING = 0.95  # doubling the replicas must bring the latency below this fraction


@dataclass(frozen=True)
class Sizing:
    """Searches by bisection, since more replicas and fewer sequences both make tokens come faster."""

    layout: Layout
    sequences: Sequence[int]  # the values to choose among, in increasing order
    replicas: Sequence[int]  # also in increasing order
    objective: Cheapest
    service: Callable[[Layout], Service]

    def best(self, guess: int) -> Layout:
        """The best deployment, or the closest if none meets the limits. `guess` is a likely number of replicas."""
        if not self.objective.traffic.is_given:
            return self._most_sequences()
        last = len(self.replicas) - 1
        low = high = min(bisect_left(self.replicas, guess), last)
        stride = 1 + high // 8
        while not self._meets(high):
            low, high, stride = high + 1, min(high + stride, last), 2 * stride
            if low > last or (2 * stride > low and self._is_hopeless(low - 1)):
                return self._at(low - 1)
        while low == high > 0 and self._meets(low := max(high - stride, 0)):
            high, stride = low, 2 * stride
        return self._at(bisect_left(range(last), True, low, high, key=self._meets))

    def _is_hopeless(self, at: int) -> bool:
        """Whether doubling the replicas hardly helps, and even the most that are allowed miss the limits."""
        last, share_used = len(self.replicas) - 1, self.objective.limits.share_used
        before, after = (self.service(self._at(place)) for place in (at, min(2 * at + 1, last)))
        return before.keeps_up and share_used(after) > _WORTH_DOUBLING * share_used(before) and not self._meets(last)

    def _meets(self, at: int) -> bool:
        return self.objective.limits.are_met(self.service(self._at(at)))

    def _at(self, at: int) -> Layout:
        """Picks the sequences for one replica count.

        Fewer lengthen the queue, so they help only if TPOT is too high.
        """
        limits, fullest = self.objective.limits, self.layout.but(replicas=self.replicas[at], mbs=self.sequences[-1])
        service = self.service(fullest)
        if limits.are_met(service) or self._queues(service):
            return fullest
        # By Little's law, this many sequences would run if their tokens came exactly at the limit.
        likely = service.requests_per_second * service.output_len * limits.per_token / self.layout.dp
        low, high, found = 0, len(self.sequences) - 2, fullest
        probe = min(bisect_left(self.sequences, likely), high)
        while low <= high:
            service = self.service(fewer := fullest.but(mbs=self.sequences[probe]))
            found = fewer if limits.are_met(service) else found
            if service.per_token <= limits.per_token:
                low = probe + 1
            elif self._queues(service):  # neither more nor fewer can help
                break
            else:
                high = probe - 1
            probe = low if self._queues(service) else (low + high) // 2
        return found

    def _queues(self, service: Service) -> bool:
        return not service.keeps_up or service.first_token > self.objective.limits.first_token

    def _most_sequences(self) -> Layout:
        layouts = [self.layout.but(replicas=self.replicas[0], mbs=count) for count in self.sequences]
        missing = bisect_left(layouts, True, key=lambda layout: not self.objective.limits.are_met(self.service(layout)))
        return layouts[max(missing - 1, 0)]
