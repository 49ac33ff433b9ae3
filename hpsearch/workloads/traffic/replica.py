"""Simulates one server from its step times, its KV cache and its scheduler."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.serving import Batching
from hpsearch.core.traffic import Answer, Load
from hpsearch.workloads.traffic.cache import Caches
from hpsearch.workloads.traffic.scheduler import Chunk, Served, serve
from hpsearch.workloads.traffic.steps import Steps


@dataclass(frozen=True)
class Replica:
    job: Job
    layout: Layout
    speeds: Batching
    steps: Steps
    caches: Caches
    slowness: float = 1  # a factor on its step times, learnt from trials

    def serve(self, load: Load) -> Served:
        served = serve(load, self.caches.capacity(self.layout.mbs), self._step_time, self.speeds.request_ms / 1000)
        pairs = zip(load.requests[load.counted], served.answers[load.counted], strict=True)
        return replace(served, answers=[self._as_received(request.input_len, answer) for request, answer in pairs])

    def steady(self, sequences: float) -> tuple[float, float]:
        """The requests per second and seconds per step, with `sequences` running and prompts arriving evenly."""
        generation = self.job.generation
        assert generation
        prompt, output = generation.input_len, generation.output_len
        budget = self.layout.batched_tokens * self.layout.dp * self.layout.pp
        sequences = min(sequences, budget * output / (prompt + output - 1))
        decoding, arriving = round(sequences * (output - 1) / output), sequences * prompt / output
        longest = min(prompt, self.layout.batched_tokens * self.layout.pp)
        tokens = max(arriving, min(longest, budget - decoding))  # prompt tokens in a step that has any
        count = math.ceil(tokens / longest)
        chunks = [(0, int(prompt - tokens / count) // 2, math.ceil(tokens / count))] * count
        context, share = decoding * (prompt + output / 2), arriving / tokens
        seconds = share * self._step_time(decoding, context, chunks)
        seconds += (1 - share) * self._step_time(max(decoding, 1), context, ())
        return sequences / output / seconds, seconds

    @property
    def most_sequences(self) -> int:
        return self.layout.mbs * self.layout.dp

    @property
    def capacity(self) -> float:
        """The most requests per second that the replica can serve."""
        return self.steady(self.most_sequences)[0]

    def seconds_when_full(self) -> tuple[float, float]:
        """The seconds that a prompt token and an output token each cost a fully loaded replica."""
        generation, sequences = self.job.generation, self.most_sequences
        assert generation
        per_output = (
            self._step_time(sequences, sequences * (generation.input_len + generation.output_len / 2), ()) / sequences
        )
        return max(1 / self.capacity - per_output * generation.output_len, 0) / generation.input_len, per_output

    def seconds_per_prompt_token(self) -> float:
        """In a step that has nothing but prompts."""
        tokens, steps = self.layout.batched_tokens, self.layout.dp * self.layout.pp
        return self._step_time(0, 0, [(0, 0, tokens)] * steps) / (tokens * steps)

    def in_flight(self, rate: float) -> int:
        """About how many sequences run at once under `rate` requests per second."""
        return bisect_left(range(self.most_sequences), rate, lo=1, key=lambda count: self.steady(count)[0])

    def _step_time(self, decoding: int, context: float, chunks: Sequence[Chunk]) -> float:
        return self.slowness * self.steps.seconds(decoding, context, chunks, self.layout.batched_tokens)

    def _as_received(self, prompt: int, answer: Answer) -> Answer:
        sent, first_token, latency, tokens = answer
        late = self.speeds.lag_steps * (latency - first_token) / max(tokens - 1, 1)
        if self.layout.pp > 1:
            late += self.slowness * self.steps.draining(prompt, self.layout.batched_tokens)
        return Answer(sent, first_token + late, latency + late, tokens)
