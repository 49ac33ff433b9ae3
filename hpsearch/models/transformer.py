"""The base of every architecture: the sizes that they share, and a plain stack of attention and MLP layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Self

from hpsearch.core.identity import UNTIMED
from hpsearch.core.model import Layer, Model, Shape
from hpsearch.models.blocks import Attention, Block, Dense, Embedding, Experts, Head, Mlp, Norm, Prediction, RopeScaling
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.vision import Vision

_NEAR_ENOUGH = 0.06  # sizes are round names: "7b" has 6.66 billion parameters


@dataclass(frozen=True, kw_only=True)
class Transformer(Shape):
    """Each architecture is a subclass that adds fields for its options.

    The blocks are GPT's unless it overrides them.
    """

    model_type: ClassVar[str]  # its name in a config.json
    other_types: ClassVar[tuple[str, ...]] = ()  # publishers' names that transformers lacks
    vision_type: ClassVar[str | None] = None  # the model_type of a config.json that combines it with a vision tower
    is_tied_with_vision: ClassVar[bool] = False  # the default of tie_word_embeddings in such a config
    projected_key: ClassVar[str] = "out_hidden_size"  # the key under which the tower's config repeats the hidden size
    modules: ClassVar[Modules]
    balances_stages: ClassVar[bool] = False
    scaled_with_width: ClassVar[tuple[str, ...]] = ("ffn_hidden_size",)  # the fields that scale with the hidden size
    batches: ClassVar[tuple[tuple[float, int], ...]] = ()  # pairs of a parameter limit and the default batch below it

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int  # the size of one expert, in a mixture of experts
    num_heads: int
    num_kv_heads: int
    vocab_size: int
    seq_length: int
    head_size: int | None = None  # set if it is not hidden_size / num_heads; read it through head_dim
    num_experts: int = 0
    experts_per_token: int = 0
    tied_embeddings: bool = True
    gated_mlp: bool = False

    # For these four, None means the family's default.
    activation: str | None = None  # under its name in transformers
    max_positions: int | None = None
    rope_theta: float | None = None
    norm_eps: float | None = None

    rope_scaling: RopeScaling | None = field(default=None, metadata=UNTIMED)
    mtp_layers: int = 0  # for multi-token prediction
    vision: Vision | None = None
    image_tokens: int = 0  # the tokens of each sample that come from the vision tower

    # Creating a shape.

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        raise NotImplementedError

    @classmethod
    def read_with_vision(cls, config: ConfigJson) -> Self:
        """Reads a config of type `vision_type`. Older ones have the language model's keys at the top level."""
        text = config.section("text_config") if config.values.get("text_config") else config
        tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", cls.is_tied_with_vision))
        shape, vision = cls.read(text), cls.read_vision(config)
        if vision and vision.last_outputs == shape.hidden_size:  # so that it follows a new hidden size
            vision = replace(vision, last_outputs=None)
        return replace(shape, vision=vision, tied_embeddings=tied)

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision | None:
        raise NotImplementedError

    def with_usual_vision(self) -> Self:
        vision = self.read_vision(ConfigJson({}, self.family))
        return replace(self, vision=vision and replace(vision, last_outputs=None))

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        """The family's standard shapes, from small to large."""
        raise NotImplementedError

    @classmethod
    def sized(
        cls, layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, vocab: int, length: int, **options: Any
    ) -> Self:
        """Builds a shape from a row of a table of sizes."""
        return cls(
            num_layers=layers,
            hidden_size=hidden,
            ffn_hidden_size=ffn,
            num_heads=heads,
            num_kv_heads=kv_heads,
            vocab_size=vocab,
            seq_length=length,
            **options,
        )

    @classmethod
    def of_size(cls, parameters: float) -> Self:
        """The nearest standard shape, with layers added or removed if its size is not close enough."""
        shape = min(cls.usual_shapes(), key=lambda shape: abs(math.log(shape.build().num_parameters / parameters)))
        size = shape.build().num_parameters
        if abs(size / parameters - 1) <= _NEAR_ENOUGH:
            return shape
        more = shape.num_layers if shape.balances_stages else 1  # its layers may differ
        per_layer = (shape.with_layers(shape.num_layers + more).build().num_parameters - size) / more
        return shape.with_layers(max(1, shape.num_layers + round((parameters - size) / per_layer)))

    def with_layers(self, layers: int) -> Self:
        """The shape with this many layers. An encoder-decoder gets this many in each stack."""
        return replace(self, num_layers=layers)

    def with_length(self, length: int, decoder_length: int | None = None) -> Self:
        """The shape at another sequence length. An encoder-decoder's second length scales with it unless given."""
        return replace(self, seq_length=length)

    def widths_for(self, hidden_size: int) -> dict[str, int]:
        """The values of the fields that scale with the hidden size, for a new hidden size."""
        return {name: hidden_size * getattr(self, name) // self.hidden_size for name in self.scaled_with_width}

    def head_size_for(self, hidden_size: int, heads: int) -> int | None:
        """The head size for a new hidden size: None if the heads divide it evenly, or else the current one."""
        return None if hidden_size % heads == 0 else self.head_size

    def problem(self) -> str | None:
        """Why transformers cannot build this shape."""
        return None

    @property
    def head_dim(self) -> int:
        return self.head_size or self.hidden_size // self.num_heads

    # Building the blocks.

    def build(self) -> Model:
        towers = [self.vision.tower(self.image_tokens, self.seq_length, self.hidden_size)] if self.vision else []
        return Model(
            shape=self,
            embedding=self.embedding(),
            after_embedding=tuple(towers),
            layers=self.layers(),
            before_head=(self.norm(),),
            head=self.head(),
            prediction=(self.prediction(),) * self.mtp_layers if self.mtp_layers else (),
            tied_embeddings=self.tied_embeddings,
            balances_stages=self.balances_stages or self.image_tokens > 0 or self.mtp_layers > 0,
        )

    def embedding(self) -> Embedding:
        return Embedding(
            length=self.seq_length,
            hidden=self.hidden_size,
            vocab=self.vocab_size,
            positions=0 if self.attention().rotary else self.max_positions or self.seq_length,
            max_positions=self.max_positions,
        )

    def layers(self) -> tuple[Layer, ...]:
        """Builds each kind of layer once and repeats it, since there may be thousands of layers."""
        return tuple(map(cache(self.layer), self.attentions(), self.mlps()))

    def attentions(self) -> Sequence[Block]:
        """Each layer's attention, or the block that replaces it."""
        return [self.attention()] * self.num_layers

    def mlps(self) -> Sequence[Mlp]:
        return [self.mlp()] * self.num_layers

    def layer(self, attention: Block, mlp: Mlp) -> Layer:
        return self.norm(), attention, self.norm(), mlp

    def prediction(self) -> Prediction:
        length, hidden, norm = self.seq_length, self.hidden_size, self.norm()
        joining = norm, norm, Dense(length=length, hidden=2 * hidden, outputs=hidden)
        layer = self.prediction_layer()
        return Prediction(length=length, hidden=hidden, joining=joining, layer=layer, norm=norm, head=self.head())

    def prediction_layer(self) -> Layer:
        return self.layer(self.attention(), self.mlps()[-1])

    def norm(self) -> Norm:
        return Norm(length=self.seq_length, hidden=self.hidden_size, rms=False, eps=self.norm_eps)

    def attention(self) -> Attention:
        return Attention(
            length=self.seq_length,
            hidden=self.hidden_size,
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            rope_theta=self.rope_theta,
            rope_scaling=self.rope_scaling,
            qkv_bias=True,
            bias=True,
            dropout=True,
        )

    def mlp(self) -> Mlp:
        dense = Mlp(
            length=self.seq_length,
            hidden=self.hidden_size,
            width=self.ffn_hidden_size,
            gated=self.gated_mlp,
            activation=self.activation,
            bias=True,
            dropout=True,
        )
        if not self.num_experts:
            return dense
        return Experts(**vars(dense), count=self.num_experts, per_token=self.experts_per_token)

    def head(self) -> Head:
        return Head(length=self.seq_length, hidden=self.hidden_size, vocab=self.vocab_size)

    # For the built-in engine.

    def transformers_keys(self) -> dict[str, Any]:
        """The arguments of the transformers config class for this shape, without dropout or special tokens."""
        return {
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "max_position_embeddings": self.max_positions or self.seq_length,
            "tie_word_embeddings": self.tied_embeddings,
        }

    def transformers_config(self) -> tuple[str, dict[str, Any]]:
        """The model_type and config arguments, including those of any vision tower."""
        keys = self.transformers_keys()
        if not (self.vision and self.vision_type):
            return self.model_type, keys
        around = self.vision.keys
        around["vision_config"][self.projected_key] = self.vision.last_outputs or self.hidden_size
        return self.vision_type, around | {"text_config": keys, "tie_word_embeddings": self.tied_embeddings}

    @property
    def auto_class(self) -> str:
        return "AutoModelForImageTextToText" if self.vision else self.modules.auto_class

    @property
    def trains_whole(self) -> bool:
        return self.modules.trains_whole or self.vision is not None

    @property
    def generates_whole(self) -> bool:
        return self.trains_whole or self.modules.generates_whole

    def activation_or(self, usual: str) -> str:
        """The activation's name, or `usual`. All tanh approximations of GELU map to the one with a fused kernel."""
        name = self.activation or usual
        return "gelu_pytorch_tanh" if name in ("gelu_new", "gelu_fast") else name


def shape_of(model: Model) -> Transformer:
    assert isinstance(model.shape, Transformer)
    return model.shape


def stated(**keys: object) -> dict[str, Any]:
    """Drops the keys whose value is None, so that they take transformers' defaults."""
    return {key: value for key, value in keys.items() if value is not None}


def ungrouped_problem(shape: Transformer) -> str | None:
    """Why a shape is invalid in a family that has no grouped-query attention, or None."""
    if shape.num_kv_heads != shape.num_heads:
        allowed = f"in {shape.family} it must equal num_heads={shape.num_heads}"
        return f"num_kv_heads={shape.num_kv_heads} is not allowed: {allowed}."
    return None


def even_heads_problem(shape: Transformer) -> str | None:
    """Like `ungrouped_problem`, for a family whose head size must also be hidden_size / num_heads."""
    if shape.head_dim * shape.num_heads != shape.hidden_size:
        return f"head_dim={shape.head_dim} is not allowed: in {shape.family} it must equal hidden_size / num_heads."
    return ungrouped_problem(shape)
