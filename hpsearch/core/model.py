"""The model that a job trains or serves: an embedding, a list of layers and a head, all made of blocks."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

from hpsearch.core.block import Block
from hpsearch.core.operations import FlashAttention, Matmul, Slice
from hpsearch.core.profile import Profile
from hpsearch.core.tables import Embedding, Head

LONGEST_DEFAULT_SEQUENCE = 4096  # for a model that is read from a config.json
WHOLE_SEQUENCE = Slice(profile=Profile(name="plain"))
_WITH_BEST_KERNELS = Slice(profile=Profile(name="best", fused=frozenset({"scan"})))

Layer = tuple[Block, ...]


@dataclass(frozen=True, kw_only=True)
class Inspected:
    """What was found by having transformers build a model whose family hpsearch does not know."""

    config: str  # the text of its config.json
    code_from: str | None  # the repository or folder with the model's custom code, if the user allowed it to run
    parameters: int
    layer_parameters: int  # in all layers together
    idle_parameters: int  # the layer parameters in experts that a given token does not visit
    flash_attention: bool
    # Why it cannot be split into pipeline stages. The metadata equals UNTIMED, which would be a circular import.
    pp_refusal: str | None = field(default=None, metadata={"untimed": True})


@dataclass(frozen=True, kw_only=True)
class Shape(ABC):
    """The sizes and options from which a model is built. Each architecture in models/ is a subclass."""

    family: str

    @abstractmethod
    def build(self) -> "Model": ...

    @property
    def trains_whole(self) -> bool:
        """Whether the built-in engine trains it with transformers' own code, without splitting or sharding it."""
        return False

    @property
    def generates_whole(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model:
    """The shape determines all other fields, so models are hashed and compared by shape alone, which is fast."""

    shape: Shape
    embedding: Embedding  # its length is the number of tokens that pass between pipeline stages
    after_embedding: tuple[Block, ...] = ()
    layers: tuple[Layer, ...]  # for an encoder-decoder, the encoder's layers and then the decoder's
    before_head: tuple[Block, ...]
    head: Head
    prediction: tuple[Block, ...] = ()  # multi-token prediction modules, one for each extra token
    tied_embeddings: bool
    balances_stages: bool = False  # pipeline stages are balanced by FLOPs instead of by the number of layers
    inspected: Inspected | None = None  # if set, the blocks only approximate the model

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.shape == other.shape

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Model({self.shape})"

    def reshaped(self, **changes: Any) -> "Model":
        """Rebuilds the model with some fields of its shape changed."""
        return replace(self.shape, **changes).build()

    # Layers.

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        """One layer of each kind, in model order. Layers that compare equal are of the same kind."""
        return tuple(dict.fromkeys(self._layer_objects.values()))

    @cached_property
    def layer_kinds(self) -> tuple[int, ...]:
        """For each layer, its index in `distinct_layers`."""
        kinds = {key: self.distinct_layers.index(layer) for key, layer in self._layer_objects.items()}
        return tuple(kinds[id(layer)] for layer in self.layers)

    @cached_property
    def layer_blocks(self) -> tuple[Block, ...]:
        """The blocks of each kind of layer."""
        return tuple(block for layer in self.distinct_layers for block in layer)

    @cached_property
    def recomputable(self) -> int:
        return reduce(or_, (block.recomputable for block in self.layer_blocks))

    def window_of(self, layer: int) -> int | None:
        """The sliding window of a layer in tokens, or None if the layer sees the whole sequence."""
        return self._sizes_by_kind[self.layer_kinds[layer]].get("window")

    # Sizes. If layers differ in a size, the last kind of layer that has it gives the value.

    @property
    def family(self) -> str:
        return self.shape.family

    @property
    def total_layers(self) -> int:
        return len(self.layers)

    @property
    def num_layers(self) -> int:
        """The number of layers. For an encoder-decoder, only the encoder's are counted."""
        return self.total_layers - self.num_decoder_layers

    @cached_property
    def num_decoder_layers(self) -> int:
        """The number of layers with cross-attention, which is 0 for a decoder-only model."""
        return sum("memory_length" in self._sizes_by_kind[kind] for kind in self.layer_kinds)

    @cached_property
    def seq_length(self) -> int:
        """The sequence length. For an encoder-decoder, this is the encoder's."""
        return self.layers[0][0].length

    @property
    def decoder_seq_length(self) -> int:
        return self.head.length if self.num_decoder_layers else 0

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The length of each sequence in a sample. The loss is computed on the last one."""
        return (self.seq_length, self.decoder_seq_length) if self.num_decoder_layers else (self.seq_length,)

    @property
    def max_positions(self) -> int | None:
        return self.embedding.max_positions

    @property
    def hidden_size(self) -> int:
        return self.embedding.hidden

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab

    @property
    def num_heads(self) -> int:
        """The number of attention heads, or of recurrent heads in a model without attention."""
        return self._sizes.get("num_heads") or self._sizes.get("state_heads", 1)

    @property
    def num_kv_heads(self) -> int:
        return self._sizes.get("num_kv_heads", self.num_heads)

    @property
    def head_dim(self) -> int:
        return self._sizes.get("head_dim", 0)

    @property
    def ffn_hidden_size(self) -> int:
        """The FFN size. In a mixture of experts, this is the size of one expert."""
        return self._sizes.get("expert_ffn_size") or self._sizes.get("ffn_hidden_size", 0)

    @property
    def num_experts(self) -> int:
        return self._sizes.get("num_experts", 0)

    @property
    def experts_per_token(self) -> int:
        return self._sizes.get("experts_per_token", 0)

    # Parameter, FLOP and byte counts.

    @cached_property
    def num_parameters(self) -> int:
        """The parameter count. A tied head counts once. Multi-token prediction is left out, here and in the FLOPs."""
        shared = self.tied_embeddings * self.head.shared_parameters(WHOLE_SEQUENCE)
        return round(sum(count * parameters_of(blocks) for count, blocks in self._pieces) - shared)

    @property
    def prediction_parameters(self) -> int:
        return round(parameters_of(self.prediction))

    @cached_property
    def flops_per_sequence(self) -> float:
        """Model FLOPs for forward and backward. Masked attention scores are counted, and recomputation is not."""
        return sum(count * _flops(blocks) for count, blocks in self._pieces)

    @cached_property
    def causal_flops_per_sequence(self) -> float:
        """Like `flops_per_sequence`, without the scores that a causal mask, a window or a chunk hides."""
        return sum(count * _causal_flops(blocks) for count, blocks in self._pieces)

    def flops_in_order(self, with_prediction: bool = False) -> list[float]:
        """The FLOPs of the embedding, of each layer and of the head, in that order."""
        flops = _flops if self.num_decoder_layers else _causal_flops  # stored T5 trials were split by full FLOPs
        first, *layers, last = (flops(blocks) for _, blocks in self._pieces)
        last += with_prediction * flops(self.prediction)
        return [first, *(layers[kind] for kind in self.layer_kinds), last]

    @property
    def head_in_layers(self) -> float:
        """The head's parameter count, as a multiple of the first layer's."""
        return parameters_of([self.head]) / parameters_of(self.layers[0])

    def cache_bytes(self, part: Slice) -> float:
        """The size of the generation cache over all layers, at the model's sequence length."""
        blocks = ((count, block) for count, piece in self._pieces for block in piece)
        return sum(count * block.cache_bytes(part, self.seq_length, windowed=False) for count, block in blocks)

    # Each of these returns why the model cannot be split over that many ranks, or None if it can.

    def tp_refusal(self, tp: int, profile: Profile, etp: int = 0) -> str | None:
        if reason := _first(block.split_refusal(tp, etp or tp, profile) for block in self.layer_blocks):
            return reason
        fewest_rows = min(self.vocab_size, *self.lengths)
        if (tp - 1) * math.ceil(fewest_rows / tp) >= fewest_rows:
            return f"TP {tp} leaves a rank with no part of the vocabulary or the sequence"
        return None

    def cp_refusal(self, cp: int, tp: int, flash_attention: bool) -> str | None:
        if cp == 1:
            return None
        if self.num_decoder_layers:
            return "context parallelism is not supported for an encoder-decoder model, which has two sequences"
        return _first(block.cp_refusal(cp, tp, flash_attention) for block in self.layer_blocks)

    def ep_refusal(self, ep: int) -> str | None:
        if ep > 1 and not self.num_experts:
            return f"EP {ep} needs experts, and this model has none"
        return _first(block.ep_refusal(ep) for block in self.layer_blocks)

    @cached_property
    def _hash(self) -> int:
        return hash(self.shape)

    @cached_property
    def _layer_objects(self) -> dict[int, Layer]:
        """The layers by object id. Even thousands of layers share a few objects, so only those are compared."""
        return {id(layer): layer for layer in self.layers}

    @cached_property
    def _sizes_by_kind(self) -> list[dict[str, int]]:
        return [_merged(block.sizes() for block in layer) for layer in self.distinct_layers]

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return _merged(self._sizes_by_kind)

    @cached_property
    def _pieces(self) -> list[tuple[int, Layer]]:
        layers = [(count, self.distinct_layers[kind]) for kind, count in Counter(self.layer_kinds).items()]
        return [(1, (self.embedding, *self.after_embedding)), *layers, (1, (*self.before_head, self.head))]


def parameters_of(blocks: Iterable[Block]) -> float:
    return sum(block.parameters(WHOLE_SEQUENCE) for block in blocks)


def _flops(blocks: Iterable[Block]) -> float:
    operations = (operation for block in blocks for operation in block.operations(WHOLE_SEQUENCE))
    return 3 * sum(operation.flops for operation in operations if isinstance(operation, Matmul | FlashAttention))


def _causal_flops(blocks: Iterable[Block]) -> float:
    operations = [operation for block in blocks for operation in block.operations(_WITH_BEST_KERNELS)]
    products = sum(operation.flops for operation in operations if isinstance(operation, Matmul))
    scores = (one.flops * one.keys_per_query / one.keys for one in operations if isinstance(one, FlashAttention))
    return 3 * (products + sum(scores))


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _merged(sizes: Iterable[dict[str, int]]) -> dict[str, int]:
    return {name: size for some in sizes for name, size in some.items()}
