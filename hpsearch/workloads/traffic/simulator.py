"""Predicts how a deployment serves its traffic by simulating one replica, or under a trace several."""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Server, replica_of
from hpsearch.core.traffic import Load, Service, rate_of
from hpsearch.workloads.traffic import loads
from hpsearch.workloads.traffic.cache import Caches
from hpsearch.workloads.traffic.objective import Cheapest, grid_of, unsized
from hpsearch.workloads.traffic.peaks import Shares, Stretch, queueing
from hpsearch.workloads.traffic.replica import Replica
from hpsearch.workloads.traffic.steps import Steps

WHOLE_TRACE = 1000  # a trace of up to this many requests is simulated on every replica
_MOST_OF_A_TRACE = 3000  # the most requests of a longer one that a simulation runs
_FEWEST_TIMED, _USUALLY_TIMED, _TRIAL_SECONDS = 10, 50, 120
_AS_HARD, _LONGEST_TRIAL_SECONDS = 0.9, 600  # a trace's trial grows until it has this fraction of the predicted times
_MOST_UTILIZATION = 0.95  # under a request rate; closer to capacity, a queue settles more slowly than any run lasts
_LONGEST_WAIT_SECONDS = 60  # under a trace, if there is no limit on the time to the first token


class Simulation(NamedTuple):
    service: Service
    preemptions: float  # per request
    fills_steps: bool


class Backlog(NamedTuple):
    """The queue of a whole trace on its busiest replica, in seconds."""

    wait: float  # for the first token, at the percentile
    left: float  # the work that is left when the trace ends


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
        self._shares = cache(lambda replicas: Shares(trace, replicas))
        self._peaks_at = cache(
            lambda replicas, most, seconds: self._shares(replicas).peaks(most, seconds, objective.limits.percentile)
        )
        self._simulated, self._trial_of_a_trace = cache(self._simulate), cache(self._peaks_to_time)
        self.backlog = cache(self._backlog)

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
        count = _MOST_OF_A_TRACE if traffic.trace else loads.enough(in_flight, is_closed=bool(users))
        if of_trial:
            affordable = _TRIAL_SECONDS * (rate or replica.steady(in_flight)[0])
            enough = max(affordable, min(_USUALLY_TIMED, 3 * affordable), _FEWEST_TIMED, 2 * in_flight)
            count = traffic.num_requests or min(count, round(enough))
        if traffic.trace:
            return self._trial_of_a_trace(layout, count)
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
            return max(self.backlog(layout, slowness).wait / allowed - 1, 0)
        return max(traffic.offered / (_MOST_UTILIZATION * replica.capacity * layout.replicas) - 1, 0)

    def _backlog(self, layout: Layout, slowness: float) -> Backlog:
        replica = self._replica(layout, slowness)
        per_input, per_output = replica.seconds_when_full()
        arrivals, inputs, outputs = self._shares(layout.replicas).busiest(per_input, per_output).T
        waits = queueing(arrivals, work := per_input * inputs + per_output * outputs)
        in_the_batch = per_output * float(outputs.mean()) * replica.most_sequences  # running work delays no admission
        return Backlog(
            wait=max(float(np.percentile(waits, self._objective.limits.percentile)) - in_the_batch, 0),
            left=max(float(arrivals[-1] + waits[-1] + work[-1]) - self._traffic.trace[-1].arrival, 0),
        )

    def _peaks_to_time(self, layout: Layout, count: int) -> Load:
        """At least `count` requests, and more if that cuts a burst so short that it seems easier than it is."""
        replica, shares, wanted = self._replica(layout, 1), self._shares(layout.replicas), self.service(layout)
        load = shares.load(*self._peaks(replica, count))
        while not self._traffic.num_requests and count < min(len(self._traffic.trace), _MOST_OF_A_TRACE):
            own = self._objective.limits.service(replica.serve(load).answers, None)
            if own.first_token >= _AS_HARD * wanted.first_token and own.per_token >= _AS_HARD * wanted.per_token:
                break
            longer = shares.load(*self._peaks(replica, count := 2 * count))
            if max(longer.requests[-1].arrival, len(longer.requests) / replica.capacity) > _LONGEST_TRIAL_SECONDS:
                break
            load = longer
        return load

    def _peaks(self, replica: Replica, most: int) -> list[Stretch]:
        # Finding them reads the whole trace, so layouts of about the same speed share them.
        seconds = 2.0 ** round(math.log2(replica.seconds_per_prompt_token()))
        return self._peaks_at(replica.layout.replicas, most, seconds)

    def _replica(self, layout: Layout, slowness: float) -> Replica:
        return Replica(self._job, layout, self._speeds, self._steps(grid_of(layout)), self.caches(layout), slowness)

    def _simulate(self, layout: Layout, slowness: float, of_trial: bool) -> Simulation:
        replica, overload = self._replica(layout, slowness), self.overload(layout, slowness)
        limits, users = self._objective.limits, self._objective.users_of_replica(layout)
        is_cut = not of_trial and len(self._traffic.trace) > WHOLE_TRACE
        if self._traffic.trace and not of_trial:
            shares = self._shares(layout.replicas)
            parts = list(map(shares.load, self._peaks(replica, _MOST_OF_A_TRACE) if is_cut else shares.all()))
        else:
            parts = [self.load(layout, of_trial, 1 if of_trial else slowness)]
        served = list(map(replica.serve, parts))
        service = limits.service([answer for one in served for answer in one.answers], users)
        if self._traffic.trace:
            rate = fmean(rate_of(one.answers) for one in served)
            service = replace(service, requests_per_second=rate, backlog=self.backlog(layout, slowness).left)
        if is_cut:  # the limits must hold at each peak, or an easy one would hide a hard one
            each = [limits.service(one.answers, users) for one in served]
            first_token = max(self.backlog(layout, slowness).wait, *(one.first_token for one in each))
            service = replace(service, first_token=first_token, per_token=max(one.per_token for one in each))
        if overload and not users:
            service = replace(service, requests_per_second=min(replica.capacity, service.requests_per_second))
        preemptions = sum(one.preemptions for one in served) / sum(len(load.requests) for load in parts)
        fills_steps = any(one.most_tokens >= layout.batched_tokens for one in served)
        return Simulation(replace(service, overload=overload), preemptions, fills_steps)
