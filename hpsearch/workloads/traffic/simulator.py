"""Predicts how a deployment serves its traffic by simulating one replica."""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Server, replica_of
from hpsearch.core.traffic import Load, Service
from hpsearch.workloads.traffic import loads
from hpsearch.workloads.traffic.cache import Caches
from hpsearch.workloads.traffic.objective import Cheapest, grid_of, unsized
from hpsearch.workloads.traffic.replica import Replica
from hpsearch.workloads.traffic.steps import Steps

MOST_OF_A_TRACE = 2000  # the most requests of a trace that a simulation runs
_FEWEST_TIMED, _USUALLY_TIMED, _TRIAL_SECONDS = 10, 50, 120
_MOST_UTILIZATION = 0.95  # under a request rate; closer to capacity, a queue settles more slowly than any run lasts
_LONGEST_WAIT_SECONDS = 60  # under a trace, if there is no limit on the time to the first token


class Simulation(NamedTuple):
    service: Service
    preemptions: float  # per request
    fills_steps: bool


class Simulator:
    """Simulates deployments. In every method, `slowness` is a factor on each step's time."""

    def __init__(
        self, job: Job, server: Server, objective: Cheapest, stored: Quantization | None, limit: float
    ) -> None:
        assert server.batching
        self._job, self._speeds, self._objective, self._traffic = job, server.batching, objective, objective.traffic
        self._steps = cache(lambda grid: Steps(replica_of(job, grid), server, grid, stored))
        self._caches = cache(lambda layout: Caches(job, server, layout, stored, limit))
        trace = np.array(self._traffic.trace)
        self._share = cache(lambda replicas: loads.fullest_share(trace, replicas))
        self._peaks = cache(lambda replicas, most: loads.at_its_peaks(self._share(replicas), most))
        self._simulated = cache(self._simulate)

    def caches(self, layout: Layout) -> Caches:
        return self._caches(unsized(layout))

    def run(self, layout: Layout, slowness: float = 1, of_trial: bool = False) -> Simulation:
        return self._simulated(layout, slowness, of_trial)

    def service(self, layout: Layout, slowness: float = 1, of_trial: bool = False) -> Service:
        return self.run(layout, slowness, of_trial).service

    def load(self, layout: Layout, of_trial: bool = False, slowness: float = 1) -> Load:
        """The requests that one replica gets. A trial's load is shorter than a simulation's."""
        generation, traffic, replica = self._job.generation, self._traffic, self._replica(layout, slowness)
        assert generation
        users, rate = self._objective.users_of_replica(layout), traffic.offered / layout.replicas
        in_flight = min(users, replica.most_sequences) if users else replica.in_flight(rate)
        count = MOST_OF_A_TRACE if traffic.trace else loads.enough(in_flight, is_closed=bool(users))
        if of_trial:
            affordable = _TRIAL_SECONDS * (rate or replica.steady(in_flight)[0])
            enough = max(affordable, min(_USUALLY_TIMED, 3 * affordable), _FEWEST_TIMED, 2 * in_flight)
            count = traffic.num_requests or min(count, round(enough))
        if traffic.trace:
            return self._peaks(layout.replicas, count)
        return (
            loads.of_users(generation, users, count) if users else loads.at_a_rate(generation, rate, in_flight, count)
        )

    def likely_replicas(self, layout: Layout, slowness: float) -> int:
        replica, limit = self._replica(layout, slowness), self._objective.limits.per_token
        counts = range(replica.most_sequences + 1)
        sequences = max(bisect_left(counts, limit, lo=1, key=lambda count: replica.steady(count)[1]) - 1, 1)
        return math.ceil((self._traffic.users or 0) / sequences + self._traffic.offered / replica.steady(sequences)[0])

    def overload(self, layout: Layout, slowness: float) -> float:
        """The fraction by which the whole traffic exceeds the capacity, or 0. A short run cannot show this."""
        replica, traffic, limits = self._replica(layout, slowness), self._traffic, self._objective.limits
        if traffic.trace:
            allowed = limits.first_token if math.isfinite(limits.first_token) else _LONGEST_WAIT_SECONDS
            return max(self._backlog(replica) / allowed - 1, 0)
        return max(traffic.offered / (_MOST_UTILIZATION * replica.capacity * layout.replicas) - 1, 0)

    def _backlog(self, replica: Replica) -> float:
        """The queueing time of a trace's requests at the percentile, in seconds, by Lindley's recursion."""
        arrivals, inputs, outputs = self._share(replica.layout.replicas).T
        per_input, per_output = replica.seconds_when_full()
        work = per_input * inputs + per_output * outputs
        ahead = np.cumsum(work) - work - arrivals
        in_the_batch = per_output * float(outputs.mean()) * replica.most_sequences  # running work delays no admission
        return max(
            float(np.percentile(ahead - np.minimum.accumulate(ahead), self._objective.limits.percentile))
            - in_the_batch,
            0,
        )

    def _replica(self, layout: Layout, slowness: float) -> Replica:
        return Replica(self._job, layout, self._speeds, self._steps(grid_of(layout)), self.caches(layout), slowness)

    def _simulate(self, layout: Layout, slowness: float, of_trial: bool) -> Simulation:
        replica, load = self._replica(layout, slowness), self.load(layout, of_trial, 1 if of_trial else slowness)
        served, overload = replica.serve(load), self.overload(layout, slowness)
        service = replace(self._objective.limits.service(served.answers, load.users), overload=overload)
        if overload and not load.users:
            service = replace(service, requests_per_second=min(replica.capacity, service.requests_per_second))
        if self._traffic.trace and not of_trial and len(load.requests) < len(self._share(layout.replicas)):
            service = replace(service, first_token=max(service.first_token, self._backlog(replica)))
        fills_steps = served.most_tokens >= layout.batched_tokens
        return Simulation(service, served.preemptions / len(load.requests), fills_steps)
