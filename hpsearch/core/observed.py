"""Runs that were made outside a search, and the predictions that take them into account."""

from dataclasses import dataclass

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Observed:
    """One such run. A field is None if the run did not report it."""

    job: Job
    layout: Layout
    seconds: float | None = None
    allocated_bytes: float | None = None  # the peak of live tensors
    reserved_bytes: float | None = None  # the peak that the allocator reserved
    ran_out_of_memory: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Posterior:
    seconds: float
    low: float  # `low` and `high` bound an 80% interval
    high: float
    peak_bytes: float
    fit_chance: float  # the probability that it fits in GPU memory
