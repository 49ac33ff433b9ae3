"""BERT with its masked-LM head: bidirectional attention, and each norm after its residual sum."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from hpsearch.core.model import Layer, Model
from hpsearch.models.blocks import Attention, Block, Dense, Mlp, Weights
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.transformer import Transformer, even_heads_problem, stated

# Layers, hidden size and heads. BERT's own two sizes, bignlp-hp-tool's 4b, 20b and 100b, and rows that fill the gaps.
_SHAPES = (
    (2, 128, 2),
    (4, 512, 8),
    (12, 768, 12),
    (24, 1024, 16),
    (24, 2048, 32),
    (48, 2560, 32),
    (48, 4096, 32),
    (44, 6144, 48),
    (56, 8192, 64),
    (96, 9216, 96),
    (96, 16384, 128),
    (128, 25600, 160),
)


@dataclass(frozen=True, kw_only=True)
class Bert(Transformer):
    family: str = "bert"
    model_type = "bert"
    batches = ((1e9, 256), (1e10, 2048), (math.inf, 4096))
    modules = Modules(
        auto_class="AutoModelForMaskedLM",
        embedding="bert.embeddings.word_embeddings",
        positions="bert.embeddings.position_embeddings",
        token_types="bert.embeddings.token_type_embeddings",
        after_positions=("bert.embeddings.LayerNorm",),
        stack="bert.encoder.layer",
        before_head=tuple(f"cls.predictions.transform.{part}" for part in ("dense", "transform_act_fn", "LayerNorm")),
        head="cls.predictions.decoder",
        norms=("*.LayerNorm",),
        blocks=("attention.self", "intermediate"),
        columns=("*.query", "*.key", "*.value", "intermediate.dense"),
        rows=("*output.dense",),
        lora_targets={"query": ("q",), "key": ("k",), "value": ("v",), "dense": ("out",)},
    )

    norm_first: ClassVar[bool] = False  # part of the identity of stored trials
    token_types: int = 2

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        config.insist("is_decoder", False)
        longest = config.whole("max_position_embeddings", 512)
        return cls(
            **config.sizes(ffn=config.required("intermediate_size"), longest=longest, tied=True),
            activation=config.activation("hidden_act", "gelu"),
            max_positions=longest,
            norm_eps=config.positive("layer_norm_eps"),
            token_types=config.whole("type_vocab_size", 2),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls.sized(layers, hidden, 4 * hidden, heads, heads, 30522, 512) for layers, hidden, heads in _SHAPES]

    def problem(self) -> str | None:
        return even_heads_problem(self)

    def build(self) -> Model:
        length, hidden, norm = self.seq_length, self.hidden_size, self.norm()
        # transformers keeps an extra bias in the head, which is used only when the embeddings are tied.
        unused = 0 if self.tied_embeddings else self.vocab_size
        return replace(
            super().build(),
            after_embedding=(Weights(length=length, hidden=hidden, count=self.token_types * hidden + unused), norm),
            before_head=(Dense(length=length, hidden=hidden, outputs=hidden, activated=True), norm),
            head=replace(self.head(), bias=True),
        )

    def layer(self, attention: Block, mlp: Mlp) -> Layer:
        assert isinstance(attention, Attention)
        return replace(attention, causal=False), self.norm(), mlp, self.norm()

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | stated(
            intermediate_size=self.ffn_hidden_size,
            hidden_act=self.activation_or("gelu"),
            layer_norm_eps=self.norm_eps,
            type_vocab_size=self.token_types,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
