"""The chunk of an encoder-decoder with T5's position biases.

Three streams pass through every layer and every stage: the encoder's, the decoder's, and the two small tables of
position biases. So a pipeline can be cut anywhere, and the gradients of what all layers share flow back by themselves.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.models.t5.modeling_t5 import T5Attention

from hpsearch.core.model import Model
from hpsearch.core.protocol import TrialSpec
from hpsearch.models.transformer import shape_of
from hpsearch.worker.chunk import Chunk, Span, Streams, local

_START_TOKEN = 0
_BIAS_TABLES = ["encoder.relative_attention_bias", "decoder.relative_attention_bias"]
_ENCODER_NORM = "encoder.final_layer_norm"


class EncoderDecoderChunk(Chunk):
    @staticmethod
    def prepare(whole: Any) -> None:
        for stack in (whole.encoder, whole.decoder):
            owner = stack.block[0].layer[0].SelfAttention
            stack.relative_attention_bias = owner.relative_attention_bias
            del owner.relative_attention_bias
        # transformers ties the head in any case, and unties it only when it loads a checkpoint that has two tables.
        whole.lm_head.weight = torch.nn.Parameter(torch.empty_like(whole.lm_head.weight))

    @staticmethod
    def layer_path(model: Model, number: int) -> str:
        stack, place = ("encoder", number) if number < model.num_layers else ("decoder", number - model.num_layers)
        return f"{stack}.{shape_of(model).modules.stack}.{place}"

    def __init__(self, whole: PreTrainedModel, spec: TrialSpec, span: Span, device: torch.device) -> None:
        super().__init__(whole, spec, span, device)
        self._num_buckets: int = whole.config.relative_attention_num_buckets

    def tokenwise(self) -> list[str]:
        return [*super().tokenwise(), *[_ENCODER_NORM] * (self.spec.model.num_layers - 1 in self.span.layers)]

    def held_paths(self) -> list[str]:
        return [*super().held_paths(), *self.by_head_paths()]

    def by_head_paths(self) -> list[str]:
        return _BIAS_TABLES * self.span.first

    def stream_shapes(self) -> list[tuple[int, ...]]:
        model = self.spec.model
        return [*super().stream_shapes(), (2, self._num_buckets, model.num_heads // self.spec.layout.tp)]

    def embed(self, tokens: Tensor, labels: Tensor) -> Streams:
        # Look both sequences up at once, since a second look-up would make a second gradient of the whole table. Each
        # rank's rows of both are adjacent.
        layout, (*shapes, _) = self.spec.layout, self.stream_shapes()
        sequences = (tokens, functional.pad(labels[:, :-1], (1, 0), value=_START_TOKEN))
        shares = [ids.reshape(layout.tp if layout.sequence_parallel else 1, -1) for ids in sequences]
        rows = self.through([self.paths.embedding], torch.cat(shares, dim=1).flatten())
        source, target = rows.split([share.shape[1] for share in shares])
        return source.view(shapes[0]), target.view(shapes[1]), self._tables()

    def embed_prompts(self, tokens: Tensor) -> Streams:
        _, target, tables = self.embed_next(tokens.new_full((len(tokens), 1), _START_TOKEN))
        return self.through([self.paths.embedding], tokens), target, tables

    def embed_next(self, tokens: Tensor) -> Streams:
        """The encoder's stream is left empty, since the cache has what the decoder needs of it."""
        target = self.through([self.paths.embedding], tokens)
        return target[:, :0], target, self._tables()

    def generation_shapes(self, rows: int, prompt_tokens: int) -> list[tuple[int, ...]]:
        source = (rows, prompt_tokens, self.spec.model.hidden_size)
        return [source, *super().generation_shapes(rows, prompt_tokens), self.stream_shapes()[-1]]

    def run_layers(self, streams: Streams, **cache: object) -> Streams:
        source, target, tables = streams
        encoders, biases = self.spec.model.num_layers, dict[int, Tensor]()
        for number, layer in zip(self.span.layers, self.layers, strict=True):
            stack = int(number >= encoders)
            if stack == 0 and not source.numel():
                continue
            if stack not in biases:
                start, stop = self.places.start, self.places.stop
                buckets = self._buckets[1][start:stop, :stop] if stack else self._buckets[0]
                biases[stack] = functional.embedding(buckets, tables[stack]).permute(2, 0, 1).contiguous()
            if stack == 0:
                source = layer(source, position_bias=biases[0])[0]
            else:  # given no bias, cross-attention would make one of zeros
                crossing = {"encoder_hidden_states": source, "encoder_decoder_position_bias": source.new_empty(0)}
                target = layer(target, position_bias=biases[1], **crossing, **cache)[0]
            if number == encoders - 1:
                source = self.through([_ENCODER_NORM], source)
        return source, target, tables

    def logits(self, streams: Streams) -> Tensor:
        return super().logits(streams[1:])

    def _tables(self) -> Tensor:
        return torch.stack([local(self.get_parameter(f"{path}.weight")) for path in _BIAS_TABLES])

    @cached_property
    def _buckets(self) -> list[Tensor]:
        """For each stack, the row of its bias table for each pair of query and key."""
        model, buckets = self.spec.model, []
        for stack, length in enumerate(model.lengths):
            places = torch.arange(length, device=self.device)
            distances = places - places.unsqueeze(1)
            buckets.append(T5Attention._relative_position_bucket(distances, stack == 0, self._num_buckets))
        return buckets
