"""Generates the requests that one replica gets. Trials and simulations use the same kinds of load."""

import math

import numpy as np

from hpsearch.core.generation import Generation
from hpsearch.core.traffic import Load, Request

_SEED = 0
_FEWEST_TO_WARM_UP, _FEWEST_COUNTED = 4, 400


def at_a_rate(generation: Generation, rate: float, in_flight: float, counted: int) -> Load:
    """Poisson arrivals, scaled to an exact mean rate. `in_flight` is about how many requests run at once."""
    before = max(math.ceil(3 * in_flight), _FEWEST_TO_WARM_UP)
    gaps = np.random.default_rng(_SEED).exponential(size=before + counted + math.ceil(in_flight))
    arrivals = np.cumsum(gaps) / (rate * gaps[before + 1 : before + counted].mean())
    requests = [Request(at, generation.input_len, generation.output_len) for at in (arrivals - arrivals[0]).tolist()]
    return Load(requests, slice(before, before + counted))


def of_users(generation: Generation, users: int, counted: int) -> Load:
    """A closed-loop load. The first answers have random lengths, or the users would stay synchronised."""
    firsts = np.random.default_rng(_SEED).integers(1, generation.output_len + 1, users).tolist()
    lengths = [*firsts, *[generation.output_len] * (counted + 2 * users)]
    requests = [Request(0, generation.input_len, length) for length in lengths]
    return Load(requests, slice(2 * users, 2 * users + counted), users)


def enough(in_flight: int, is_closed: bool) -> int:
    """The number of requests that a simulation measures. A closed-loop load has no bursts, so it needs fewer."""
    return max(2 * in_flight, _FEWEST_COUNTED // 2) if is_closed else max(6 * in_flight, _FEWEST_COUNTED)


def as_benchmarks_do(generation: Generation, users: int, rounds: int, shortest: float) -> Load:
    """A benchmark's load: all users start at once, and every request counts.

    Lengths are random, between the fraction `shortest` of the stated length and the whole of it.
    """
    chance, count = np.random.default_rng(_SEED), rounds * users
    inputs, outputs = (
        chance.integers(math.ceil(shortest * length), length + 1, count).tolist()
        for length in (generation.input_len, generation.output_len)
    )
    return Load([Request(0, *lengths) for lengths in zip(inputs, outputs, strict=True)], slice(count), users)
