"""One rank's share of a served model, and its part in generating a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import LogitsProcessorList

from hpsearch.core.generation import Generation, group_sizes
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.building import build_chunks
from hpsearch.worker.chunk import Span, Streams
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.generation.cache import KvCache, cache_keyword
from hpsearch.worker.generation.choosing import Chooser
from hpsearch.worker.generation.sharding import split_tensors
from hpsearch.worker.weights import materialize

OnToken = Callable[[int], None]  # called with a token's index, once this rank has done its part for the whole batch


@dataclass
class _Group:
    prompts: Tensor
    cache: KvCache
    chooser: Chooser
    choice: Tensor | None = None
    sending: list[dist.Work | None] = field(default_factory=list)

    def finish_sending(self) -> None:
        while self.sending:
            if work := self.sending.pop():
                work.wait()


class Replica:
    def __init__(self, spec: TrialSpec, generation: Generation, device: torch.device) -> None:
        """Builds and shards the model without giving it memory; `materialize` does that."""
        self._spec, self._generation, self._device, self._dtype = spec, generation, device, DTYPES[spec.precision]
        self._tensor_group, _ = dist.new_subgroups(spec.layout.tp)
        self._tp, self._seen_batch = self._tensor_group.size(), 0
        self._stage: int = dist.get_rank() // self._tp
        self._last: int = dist.get_world_size() // self._tp - 1
        # Chosen tokens return in their own process group, or NCCL would queue them behind a send that waits for them.
        self._token_group = dist.new_group()
        self._connect()
        (self.chunk,) = build_chunks(spec, [Span.of(spec.layout.stage_layers, self._stage)], device)
        self.shares = split_tensors(self.chunk, self._tensor_group) if self._tp > 1 else {}

    def materialize(self) -> None:
        chunk = self.chunk.eval()
        for parameter in chunk.parameters():
            parameter.data = parameter.data.to(self._dtype)
        tables = self._tables()
        is_tied = self._spec.model.tied_embeddings and len(tables) == 2
        if is_tied:  # materializing both would untie them
            tables[1].register_parameter("weight", None)
        materialize(chunk, self._device, lambda name, _: self.shares.get(name.rpartition(".")[0]))
        if is_tied:
            tables[1].weight = tables[0].weight

    @torch.no_grad()
    def generate(self, prompts: Tensor, on_token: OnToken) -> Tensor | None:
        """Generates for a batch of prompts. The last stage returns the new tokens, and the others None."""
        model, generation, self._seen_batch = self._spec.model, self._generation, len(prompts)
        groups = [
            _Group(part, KvCache(model, generation.output_len), Chooser(generation, self._device, seed))
            for seed, part in enumerate(prompts.split(group_sizes(len(prompts), self._last + 1)))
        ]
        for number in range(generation.output_len):
            for group in groups:
                self._advance(group, number)
            on_token(number)
        for group in groups:
            group.finish_sending()
        return torch.cat([group.chooser.text() for group in groups]) if self.chunk.span.last else None

    def observed_layout(self) -> Layout:
        """Returns the layout as read back from the process groups, the modules and the batch that they were given."""
        layers = list(self._spec.layout.stage_layers)
        layers[self._stage] = len(self.chunk.layers)
        pp, batch = self._last + 1, self._seen_batch
        return replace(self._spec.layout, tp=self._tp, pp=pp, mbs=batch, stage_layers=tuple(layers))

    @cached_property
    def _cache_keywords(self) -> set[str]:
        return {cache_keyword(layer) for layer in self.chunk.layers}

    def _tables(self) -> list[nn.Module]:
        return self.chunk.tables

    def _advance(self, group: _Group, number: int) -> None:
        chunk = self.chunk
        prompt = 1 if self._spec.model.num_decoder_layers else self._generation.input_len  # as the decoder sees it
        chunk.places = range(prompt + number - 1 if number else 0, prompt + number)
        streams = self._continued(group) if number else self._begun(group)
        group.finish_sending()
        streams = chunk.run_layers(streams, **dict.fromkeys(self._cache_keywords, group.cache.whole))
        if not chunk.span.last:
            following = self._rank_of(self._stage + 1)
            group.sending = [dist.isend(stream.contiguous(), following) for stream in streams if stream.numel()]
            return
        group.choice = group.chooser.choose(chunk.logits(tuple(stream[:, -1:] for stream in streams)).squeeze(1))
        if number + 1 < self._generation.output_len:
            group.sending = [
                dist.isend(group.choice, self._rank_of(s), self._token_group) for s in self._token_receivers()
            ]

    def _begun(self, group: _Group) -> Streams:
        if self.chunk.span.first:
            return self.chunk.embed_prompts(group.prompts)
        return self._received(len(group.prompts), self._generation.input_len)

    def _continued(self, group: _Group) -> Streams:
        rows = len(group.prompts) * self._generation.beam_width
        if self._stage in self._token_receivers():
            group.choice = group.prompts.new_empty(2, rows)
            dist.recv(group.choice, self._rank_of(self._last), self._token_group)
        if group.choice is None:
            return self._received(rows, 0)
        tokens, parents = group.choice
        if self._generation.beam_width > 1:
            group.cache.follow(parents)
        return self.chunk.embed_next(tokens.unsqueeze(1)) if self.chunk.span.first else self._received(rows, 0)

    def _received(self, rows: int, prompt_tokens: int) -> Streams:
        shapes = self.chunk.generation_shapes(rows, prompt_tokens)
        streams = tuple(torch.empty(shape, dtype=self._dtype, device=self._device) for shape in shapes)
        for stream in streams:
            if stream.numel():
                dist.recv(stream, self._rank_of(self._stage - 1))
        return streams

    def _token_receivers(self) -> range:
        """Returns the stages that need the chosen tokens: the first, and in a beam search all that have a cache."""
        return range(self._last if self._generation.beam_width > 1 else min(self._last, 1))

    def _rank_of(self, stage: int) -> int:
        return dist.get_rank() + (stage - self._stage) * self._spec.layout.tp

    def _connect(self) -> None:
        """Uses each link once. NCCL sets a link up on first use, and both ends must be free at that time."""
        word = torch.zeros(1, device=self._device)
        dist.all_reduce(word, group=self._tensor_group)
        links = [(stage, stage + 1, None) for stage in range(self._last)]
        for sender, receiver, group in (
            *links,
            *((self._last, stage, self._token_group) for stage in self._token_receivers()),
        ):
            if self._stage == sender:
                dist.send(word, self._rank_of(receiver), group)
            elif self._stage == receiver:
                dist.recv(word, self._rank_of(sender), group)


class WholeReplica(Replica):
    """A model of no known family generates on one rank, by transformers' own loop and with its own kind of cache."""

    def _tables(self) -> list[nn.Module]:
        whole: Any = self.chunk.whole
        return [whole.get_input_embeddings(), whole.get_output_embeddings()]

    @torch.no_grad()
    def generate(self, prompts: Tensor, on_token: OnToken) -> Tensor | None:
        generation, self._seen_batch = self._generation, len(prompts)

        def watch(tokens: Tensor, scores: Tensor) -> Tensor:
            on_token(tokens.shape[1] - generation.input_len)
            return scores

        way: dict[str, Any] = {"do_sample": True, "top_k": generation.top_k, "top_p": generation.top_p or 1.0}
        if generation.is_greedy or generation.beam_width > 1:
            way = {"do_sample": False, "num_beams": generation.beam_width}
        whole: Any = self.chunk.whole
        whole.generation_config.eos_token_id = None
        text: Tensor = whole.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=generation.output_len,
            use_cache=True,
            logits_processor=LogitsProcessorList([watch]),
            **way,
        )
        return text[:, generation.input_len :]


def replica_for(spec: TrialSpec, generation: Generation, device: torch.device) -> Replica:
    return (WholeReplica if spec.model.shape.generates_whole else Replica)(spec, generation, device)
