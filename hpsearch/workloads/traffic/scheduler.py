"""Simulates continuous batching with chunked prefill and a paged cache. Tests check its steps against vLLM's."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from operator import mul

from hpsearch.core.traffic import Answer, Load

BLOCK = 16  # tokens in a block of the cache
_WASTED = [[-(offset + step) % BLOCK for offset in range(BLOCK)] for step in range(BLOCK)]  # unused last slots

Chunk = tuple[int, int, int]  # a request's index, its tokens that are already cached, and the tokens that a step adds
# Returns a step's seconds from the number of decoding sequences, their total length, and the prefill chunks.
StepTime = Callable[[int, float, Sequence[Chunk]], float]
# Is called for each run of similar steps, with their number, the decoding requests and the prefill chunks.
OnStep = Callable[[int, Collection[int], Sequence[Chunk]], None]


@dataclass(frozen=True)
class Capacity:
    sequences: int
    tokens: int  # per step; at least `sequences`
    blocks: float  # enough for the longest request
    blocks_per_sequence: float = 0  # a fixed number, for sliding windows and recurrent states
    chunk: int = 2**62  # the most tokens of one prompt in a step


@dataclass(frozen=True)
class Served:
    answers: list[Answer]
    most_sequences: int
    most_tokens: int
    preemptions: int


def serve(
    load: Load, capacity: Capacity, step_time: StepTime, delay: float = 0, on_step: OnStep | None = None
) -> Served:
    """A request reaches the scheduler `delay` seconds after it is sent."""
    scheduler = _Scheduler(load, capacity, delay)
    while scheduler.advance(step_time, on_step):
        pass
    answers = [
        Answer(sent, first - sent, last - sent, request.output_len)
        for request, sent, first, last in zip(load.requests, scheduler.sent, scheduler.first, scheduler.last)  # noqa: B905
    ]
    return Served(answers, scheduler.most_sequences, scheduler.most_tokens, scheduler.preemptions)


class _Scheduler:
    """Decoding requests all grow by one token a step, so each is stored as an offset: its length minus the step.

    A step therefore never has to loop over them.
    """

    def __init__(self, load: Load, capacity: Capacity, delay: float) -> None:
        self._requests, self._capacity, self._delay = load.requests, capacity, delay
        self._now, self._step, self._next_to_send = 0.0, 0, min(load.users or len(load.requests), len(load.requests))
        self.sent = [request.arrival for request in load.requests]
        self.first, self.last = [math.inf] * len(self.sent), [math.inf] * len(self.sent)
        self.most_sequences = self.most_tokens = self.preemptions = 0
        self._prompts = [request.input_len for request in load.requests]  # after a preemption, with the output so far
        self._coming, self._waiting = deque(range(self._next_to_send)), deque[int]()
        self._unfinished: list[tuple[int, int]] = []  # partly prefilled prompts, each with its cached tokens
        self._decoding: dict[int, int] = {}  # each request's offset, in the order of admission
        self._offsets, self._by_remainder = 0, [0] * BLOCK  # the sum of the offsets, and their counts modulo BLOCK
        self._endings: list[tuple[int, int, int]] = []  # a heap of (last step, request, offset)

    def advance(self, step_time: StepTime, on_step: OnStep | None) -> bool:
        """Runs one step, or all decode-only steps until something changes. Returns False when no work is left."""
        coming, waiting, decoding = self._coming, self._waiting, self._decoding
        if not (decoding or waiting or self._unfinished):
            if not coming:
                return False
            self._now = max(self._now, self.sent[coming[0]] + self._delay)
        while coming and self.sent[coming[0]] + self._delay <= self._now:
            waiting.append(coming.popleft())
        preemptions = self.preemptions
        chunks = self._chunks() if waiting or self._unfinished or not self._fits(1) else []
        count, steps = len(decoding), 1
        context = self._offsets + count * (self._step + 1)
        seconds = step_time(count, context, chunks)
        if not chunks and preemptions == self.preemptions and (steps := self._quiet_steps(seconds)) > 1:
            seconds = steps * step_time(count, context + count * (steps - 1) / 2, chunks)
        if on_step:
            on_step(steps, decoding, chunks)
        self._now += seconds
        self._step += steps
        self._finish(chunks)
        return True

    def _chunks(self) -> list[Chunk]:
        """Schedules a step. Running requests go first, the newest are preempted if needed, then others are admitted."""
        capacity, waiting, preemptions = self._capacity, self._waiting, self.preemptions
        chunks, tokens, free = list[Chunk](), capacity.tokens - len(self._decoding), self._free_blocks(1)
        refused = list[int]()
        for number, cached in self._unfinished:
            size = min(self._prompts[number] - cached, tokens, capacity.chunk)
            if (need := self._blocks(cached + size)) <= free:
                chunks.append((number, cached, size))
                tokens, free = tokens - size, free - need
            else:
                refused.append(number)
        for number in reversed(refused):
            self._preempt(number)
        while free < 0:
            number = next(reversed(self._decoding))
            self._prompts[number] = self._stop_decoding(number) + self._step + 1
            self._preempt(number)
            free = self._free_blocks(1)
        places = capacity.sequences - len(self._decoding) if preemptions == self.preemptions else 0
        while waiting and tokens and len(chunks) < places:
            prompt = self._prompts[waiting[0]]
            if (need := self._blocks(prompt)) > free:  # the whole prompt must fit, however small this chunk is
                break
            chunks.append((waiting.popleft(), 0, size := min(prompt, tokens, capacity.chunk)))
            tokens, free = tokens - size, free - need
        self.most_sequences = max(self.most_sequences, len(self._decoding) + len(chunks))
        self.most_tokens = max(self.most_tokens, capacity.tokens - tokens)
        return chunks

    def _quiet_steps(self, seconds: float) -> int:
        """The number of steps until a request ends, a new one could be admitted, or the cache may be full."""
        steps = self._endings[0][0] - self._step
        if self._coming and not self._waiting:
            steps = min(steps, math.ceil((self.sent[self._coming[0]] + self._delay - self._now) / seconds))
        while steps > 1 and not self._fits(steps):
            steps //= 2
        return steps

    def _finish(self, chunks: Sequence[Chunk]) -> None:
        self._unfinished, step, endings = [], self._step, self._endings
        for number, cached, size in chunks:
            if (length := cached + size) < self._prompts[number]:
                self._unfinished.append((number, length))
                continue
            _, input_len, output_len = self._requests[number]
            self.first[number] = min(self.first[number], self._now)
            self._decoding[number] = offset = length - step
            self._offsets += offset
            self._by_remainder[offset % BLOCK] += 1
            heappush(endings, (input_len + output_len - 1 - offset, number, offset))  # the last token is never read
        while endings and endings[0][0] <= step:
            _, number, offset = heappop(endings)
            if self._decoding.get(number) == offset:  # otherwise it has been preempted since
                self._stop_decoding(number)
                self.last[number] = self._now
                if self._next_to_send < len(self.sent):
                    self.sent[self._next_to_send] = self._now
                    self._coming.append(self._next_to_send)
                    self._next_to_send += 1

    def _preempt(self, number: int) -> None:
        self._waiting.appendleft(number)
        self.preemptions += 1

    def _stop_decoding(self, number: int) -> int:
        offset = self._decoding.pop(number)
        self._offsets -= offset
        self._by_remainder[offset % BLOCK] -= 1
        return offset

    def _blocks(self, tokens: int) -> float:
        return -(-tokens // BLOCK) + self._capacity.blocks_per_sequence

    def _fits(self, steps: int) -> bool:
        return self._free_at_least(steps) >= 0 or self._free_blocks(steps) >= 0

    def _free_at_least(self, steps: int) -> float:
        """A lower bound on the free blocks, which assumes that each sequence wastes a whole block."""
        capacity, count = self._capacity, len(self._decoding)
        tokens = self._offsets + count * (self._step + steps)
        return capacity.blocks - tokens / BLOCK - count * (capacity.blocks_per_sequence + 1)

    def _free_blocks(self, steps: int) -> float:
        """The blocks that decoding requests leave free after `steps` more steps."""
        wasted: int = sum(map(mul, self._by_remainder, _WASTED[(self._step + steps) % BLOCK]))
        return self._free_at_least(steps) + len(self._decoding) - wasted / BLOCK
