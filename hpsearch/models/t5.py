"""T5 and mT5: an encoder and a decoder, with RMSNorm, no biases, and a learned bias for relative positions."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from hpsearch.core.limits import MOST_LAYERS
from hpsearch.core.model import Model
from hpsearch.models.blocks import Attention, Head, Mlp, Norm, Weights
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.transformer import Transformer, stated, ungrouped_problem

_INPUTS, _TARGETS = 512, 128  # the sequence lengths of span corruption
# Layers in each stack, hidden size, FFN size, heads and their size. All but the 4-, 24x1024- and 96-layer rows and
# the first are bignlp-hp-tool's.
_SHAPES = (
    (2, 64, 192, 2, 32),
    (4, 256, 704, 4, 64),
    (8, 512, 1024, 6, 64),
    (12, 768, 2048, 12, 64),
    (24, 1024, 2816, 16, 64),
    (24, 2048, 5120, 32, 64),
    (24, 4096, 10240, 64, 64),
    (36, 5120, 10880, 80, 64),
    (48, 6144, 10880, 96, 64),
    (48, 7680, 20480, 96, 128),
    (48, 12288, 32768, 96, 128),
    (96, 16384, 45056, 128, 128),
)


@dataclass(frozen=True, kw_only=True)
class T5(Transformer):
    """`num_layers` and `seq_length` are the encoder's."""

    family: str = "t5"
    model_type = "t5"
    batches = ((1e9, 2048), (math.inf, 1920))
    usual_vocabulary: ClassVar[int] = 29000
    usual_mlp: ClassVar[str] = "relu"
    modules = Modules(
        auto_class="AutoModelForSeq2SeqLM",
        embedding="shared",
        stack="block",  # in both the encoder and the decoder
        before_head=("decoder.final_layer_norm",),
        norms=("*.layer_norm",),
        blocks=("*Attention", "*.DenseReluDense"),
        columns=("*Attention.[qkv]", "*.wi*"),
        rows=("*Attention.o", "*.wo"),
        lora_targets={
            **{"q": ("q",), "k": ("k",), "v": ("v",), "o": ("out",)},
            **{"wi": ("up",), "wi_0": ("gate",), "wi_1": ("up",), "wo": ("down",)},
        },
    )

    gated_mlp: bool = True
    num_decoder_layers: int
    decoder_seq_length: int = _TARGETS
    position_buckets: int = 32  # the buckets of the relative position bias

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        mlp = config.text("feed_forward_proj", cls.usual_mlp)
        keys = {"layers": "num_layers", "hidden": "d_model", "heads": "num_heads"}
        sizes = config.sizes(**keys, ffn=config.required("d_ff"), longest=_INPUTS, tied=True)
        # transformers 5 saves every T5 as tied, and marks an untied one with scale_decoder_outputs=false.
        sizes["tied_embeddings"] = sizes["tied_embeddings"] and config.flag("scale_decoder_outputs", True)
        activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
        return cls(
            **sizes,
            gated_mlp=mlp.startswith("gated-"),
            head_size=config.whole("d_kv", 64, WIDEST),
            num_decoder_layers=config.whole("num_decoder_layers", sizes["num_layers"], MOST_LAYERS),
            activation=config.known_activation("feed_forward_proj", activation),
            norm_eps=config.positive("layer_norm_epsilon"),
            position_buckets=config.whole("relative_attention_num_buckets", 32, least=4),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        vocab = cls.usual_vocabulary
        return [
            cls.sized(layers, hidden, ffn, heads, heads, vocab, _INPUTS, head_size=head, num_decoder_layers=layers)
            for layers, hidden, ffn, heads, head in _SHAPES
        ]

    def with_layers(self, layers: int) -> Self:
        return replace(self, num_layers=layers, num_decoder_layers=layers)

    def with_length(self, length: int, decoder_length: int | None = None) -> Self:
        targets = decoder_length or math.ceil(self.decoder_seq_length * length / self.seq_length)
        return replace(self, seq_length=length, decoder_seq_length=targets)

    def problem(self) -> str | None:
        return ungrouped_problem(self)

    def build(self) -> Model:
        """Both sequences are embedded on the first stage and pass through all stages, so no other needs the table."""
        length, targets = self.seq_length, replace(self, seq_length=self.decoder_seq_length)
        norm, own = targets.norm(), targets.attention()
        cross = replace(own, causal=False, memory_length=length, position_bias=False)
        encoder = self.layer(replace(self.attention(), causal=False), self.mlp())
        decoder = (norm, own, norm, cross, norm, targets.mlp())
        bias_tables = Weights(length=length, hidden=self.hidden_size, count=2 * self.position_buckets * self.num_heads)
        return Model(
            shape=self,
            embedding=replace(self.embedding(), length=length + self.decoder_seq_length, positions=0),
            after_embedding=(bias_tables, self.norm()),  # the encoder's last norm is too small to be placed exactly
            layers=(encoder,) * self.num_layers + (decoder,) * self.num_decoder_layers,
            before_head=(norm,),
            head=targets.head(),
            tied_embeddings=self.tied_embeddings,
        )

    def norm(self) -> Norm:
        return replace(super().norm(), rms=True, saves_wide=True)

    def attention(self) -> Attention:
        return replace(super().attention(), position_bias=True, qkv_bias=False, bias=False)

    def mlp(self) -> Mlp:
        return replace(super().mlp(), bias=False)

    def head(self) -> Head:
        return replace(super().head(), input_scale=self.hidden_size**-0.5 if self.tied_embeddings else 1)

    def transformers_keys(self) -> dict[str, Any]:
        return stated(
            vocab_size=self.vocab_size,
            d_model=self.hidden_size,
            d_kv=self.head_dim,
            d_ff=self.ffn_hidden_size,
            num_layers=self.num_layers,
            num_decoder_layers=self.num_decoder_layers,
            num_heads=self.num_heads,
            relative_attention_num_buckets=self.position_buckets,
            feed_forward_proj="gated-" * self.gated_mlp + self.activation_or("gelu_new" if self.gated_mlp else "relu"),
            layer_norm_epsilon=self.norm_eps,
            tie_word_embeddings=self.tied_embeddings,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )


@dataclass(frozen=True, kw_only=True)
class Mt5(T5):
    family: str = "mt5"
    model_type = "mt5"
    usual_vocabulary = 250000
    usual_mlp = "gated-gelu"

    def head(self) -> Head:
        return replace(super().head(), input_scale=1)
