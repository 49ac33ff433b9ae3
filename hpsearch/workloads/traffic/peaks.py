"""Picks the parts of a trace that are simulated or timed. Its requests go to the replicas in round-robin order."""

import numpy as np

from hpsearch.core.traffic import Load, Request

_SHORTEST_SPAN, _BETWEEN_PEAKS = 0.001, 30  # seconds
_KINDS_OF_PEAK = 3

Array = np.typing.NDArray[np.float64]
Stretch = range  # the rows of the trace that one replica gets during some time


class Shares:
    """A trace, with a row for each request and the fields of Request, as this many replicas get it."""

    def __init__(self, trace: Array, replicas: int) -> None:
        self._trace, self._replicas = trace, replicas
        self._tokens = np.array([np.bincount(np.arange(len(trace)) % replicas, own) for own in trace[:, 1:].T])

    def busiest(self, per_input: float, per_output: float) -> Array:
        """The requests of the replica with the most work, given what a token in and a token out cost."""
        own = int((np.array([per_input, per_output]) @ self._tokens).argmax())
        return self._trace[own :: self._replicas]

    def all(self) -> list[Stretch]:
        return [range(own, len(self._trace), self._replicas) for own in range(self._replicas)]

    def peaks(self, most: int, per_input: float, percentile: float) -> list[Stretch]:
        """The hardest stretches on any replica, with at most `most` requests in all. They are whole shares if possible.

        They are those with the most slow first tokens, and those in which input and output tokens arrive fastest.
        `per_input` is about the seconds that a prompt token takes.
        """
        longest = -(-len(self._trace) // self._replicas)
        if longest <= most and sum(map(len, whole := self._peaks(longest, per_input, percentile))) <= most:
            return whole
        return self._peaks(min(max(most // _KINDS_OF_PEAK, 1), longest), per_input, percentile)[:most]

    def load(self, *stretches: Stretch) -> Load:
        """The stretches one after another, with long pauses between them cut short."""
        rows = np.array(sorted(set().union(*stretches), key=lambda row: (row % self._replicas, row)))
        gaps = np.diff(self._trace[rows, 0], prepend=self._trace[rows[0], 0])
        jumps = np.diff(rows, prepend=rows[0]) != self._replicas
        gaps[jumps] = np.minimum(abs(gaps[jumps]), _BETWEEN_PEAKS)
        requests = zip(np.cumsum(gaps).tolist(), *self._trace[rows, 1:].astype(int).T.tolist(), strict=True)
        return Load([Request(*request) for request in requests], slice(len(rows)))

    def _peaks(self, count: int, per_input: float, percentile: float) -> list[Stretch]:
        size, replicas = len(self._trace), self._replicas
        padded = np.vstack([self._trace, np.tile([self._trace[-1, 0], 0, 0], (-size % replicas, 1))])
        arrivals, inputs, outputs = padded.reshape(-1, replicas, 3).transpose(2, 0, 1)  # a column for each replica

        def sums(values: Array) -> Array:
            totals: Array = np.cumsum(np.vstack([np.zeros(replicas), values]), axis=0)
            return totals[count:] - totals[:-count]

        waits = queueing(arrivals, per_input * inputs)
        first_tokens = np.where(inputs > 0, waits + per_input * inputs, 0)
        # Some stretch has at least as large a share of slow requests as the whole trace. Their times break ties.
        is_slow = first_tokens >= np.percentile(first_tokens.ravel()[:size], percentile)
        start, own = divmod(int(sums(is_slow + first_tokens / (count * first_tokens.max())).argmax()), replicas)
        # A simulation starts with an empty queue, so this stretch begins where its queue did.
        start = max(np.flatnonzero(waits[: start + 1, own] == 0)[-1], start - count // 2)
        spans = arrivals[count - 1 :] - arrivals[: len(arrivals) - count + 1] + _SHORTEST_SPAN
        firsts = [start * replicas + own, *((sums(tokens) / spans).argmax() for tokens in (inputs, outputs))]
        return [range(first, size, replicas)[:count] for first in dict.fromkeys(map(int, firsts))]


def queueing(arrivals: Array, work: Array) -> Array:
    """The seconds that each request waits for the work of earlier ones, by Lindley's recursion."""
    ahead = np.cumsum(work, axis=0) - work - arrivals
    waits: Array = ahead - np.minimum.accumulate(ahead, axis=0)
    return waits
