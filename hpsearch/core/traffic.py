"""The requests that a server gets, the limits on their latency, and how the server performed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

_MOST_GROWTH, _SURE_GROWTH = 0.03, 0.5  # growth in waiting time: per second of traffic, and in total seconds


class Request(NamedTuple):
    arrival: float  # seconds
    input_len: int
    output_len: int


class Answer(NamedTuple):
    """The timing of one answered request, in seconds."""

    sent: float
    first_token: float  # the time from sending to the first token
    latency: float  # the time from sending to the last token
    output_len: int


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The traffic to serve. Without a rate, users or a trace, there is one user for each of the server's slots."""

    rate: float | None = None  # requests a second, with Poisson arrivals
    users: int | None = None  # each user sends a new request as soon as the previous one is answered
    trace: tuple[Request, ...] = field(default=(), hash=False)  # in the order of arrival
    num_requests: int | None = None  # the number of requests that a trial measures
    max_model_len: int | None = None  # the longest request that the server must admit, if that is known
    has_fp8_cache: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the load is open-loop: requests keep arriving however slow the answers are."""
        return bool(self.rate or self.trace)

    @property
    def span(self) -> float:
        """The seconds from the trace's first request to its last, or 0 without a trace."""
        return self.trace[-1].arrival - self.trace[0].arrival if self.trace else 0

    @property
    def offered(self) -> float:
        """The offered requests per second. It is 0 for a closed-loop load, or if all requests arrive at once."""
        return self.rate or ((len(self.trace) - 1) / self.span if self.span else 0)

    @cached_property
    def longest(self) -> int:
        """The tokens of the trace's longest request, or 0 without a trace."""
        return max((request.input_len + request.output_len for request in self.trace), default=0)

    @property
    def is_given(self) -> bool:
        return self.is_open or bool(self.users)


@dataclass(frozen=True)
class Load:
    """The requests that one replica gets in a simulation or a trial."""

    requests: Sequence[Request]
    counted: slice  # the measured requests; earlier ones warm the server up, and later ones keep it loaded
    users: int | None = None  # the most requests that are in flight at once


@dataclass(frozen=True)
class Service:
    """How one replica performed. Times are in seconds, and the first two are at the limits' percentile."""

    first_token: float
    per_token: float  # 0 if no answer has a second token
    latency: float  # the mean
    output_len: float  # the mean
    requests_per_second: float
    overload: float = 0  # the fraction by which the traffic exceeds the replica's capacity
    backlog: float = 0  # the seconds of work that are left when a trace ends

    @property
    def keeps_up(self) -> bool:
        return not self.overload

    @property
    def drain(self) -> float:
        """How long the replica stays busy after a trace ends. A few very long answers do not keep it busy."""
        return max(self.backlog, self.latency)

    @property
    def tokens_per_second(self) -> float:
        return self.requests_per_second * self.output_len


@dataclass(frozen=True)
class Limits:
    first_token: float = math.inf  # seconds
    per_token: float = math.inf
    percentile: float = 90

    def service(self, answers: Sequence[Answer], users: int | None) -> Service:
        """Summarises the measured answers of one run, whether it was simulated or timed."""
        _, first, latency, tokens = np.array(answers, dtype=float).T
        per_token = (latency - first) / np.maximum(tokens - 1, 1)
        rate = users / latency.mean() if users else rate_of(answers)  # Little's law
        return Service(
            first_token=float(np.percentile(first, self.percentile)),
            per_token=float(np.percentile(per_token[tokens > 1], self.percentile)) if tokens.max() > 1 else 0,
            latency=float(latency.mean()),
            output_len=float(tokens.mean()),
            requests_per_second=float(rate),
        )

    def share_used(self, service: Service) -> float:
        """The larger of TTFT and TPOT, each as a fraction of its limit."""
        return max(service.first_token / self.first_token, service.per_token / self.per_token)

    def are_met(self, service: Service) -> bool:
        return service.keeps_up and self.share_used(service) <= 1


def rate_of(answers: Sequence[Answer]) -> float:
    """The requests per second of an open-loop run. If all were sent at once, it is the rate of their answers."""
    span = max(one.sent for one in answers) - min(one.sent for one in answers)
    return (len(answers) - 1) / span if span else len(answers) / max(one.latency for one in answers)


def growth(sent: Sequence[float], waits: Sequence[float]) -> float:
    """How much the waiting time grows per second of traffic, or 0 if the growth could be noise."""
    span = max(sent) - min(sent)
    slope = float(np.polyfit(np.array(sent) - min(sent), waits, 1)[0]) if span else 0
    return slope if slope * span > max(_MOST_GROWTH * span, _SURE_GROWTH) else 0
