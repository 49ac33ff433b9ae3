"""OPT: GPT-3 with ReLU. Only the 350M model has a narrower embedding, and its norms after the residual sums."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.model import Layer, Model
from hpsearch.models.blocks import Attention, Block, Dense, Embedding, Mlp
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.transformer import Transformer, even_heads_problem, stated

_UNUSED_POSITIONS = 2


@dataclass(frozen=True, kw_only=True)
class Opt(Transformer):
    family: str = "opt"
    model_type = "opt"
    modules = Modules(
        embedding="model.decoder.embed_tokens",
        before_positions=("model.decoder.project_in",),
        positions="model.decoder.embed_positions",
        stack="model.decoder.layers",
        before_head=("model.decoder.final_layer_norm", "model.decoder.project_out"),
        norms=("*_layer_norm",),
        blocks=("self_attn", "fc1"),
        columns=("self_attn.[qkv]_proj", "fc1"),
        rows=("self_attn.out_proj", "fc2"),
        divided_by_tp=("self_attn.num_heads",),  # otherwise a rank would split its share into too many heads
        lora_targets={
            **{"q_proj": ("q",), "k_proj": ("k",), "v_proj": ("v",), "out_proj": ("out",)},
            **{"fc1": ("up",), "fc2": ("down",)},
        },
    )

    activation: str | None = "relu"
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    embedding_size: int | None = None  # the embedding's width, if it is projected to hidden_size
    norm_first: bool = True  # norms come before each branch instead of after each residual sum

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        config.insist("layer_norm_elementwise_affine", True)
        config.insist("_remove_final_layer_norm", False)
        longest, bias = config.whole("max_position_embeddings", 2048), config.flag("enable_bias", True)
        sizes = config.sizes(ffn=config.required("ffn_dim"), longest=longest, tied=True)
        table = config.optional("word_embed_proj_dim", most=WIDEST)
        return cls(
            **sizes,
            attention_bias=bias,
            mlp_bias=bias,
            activation=config.activation("activation_function", "relu"),
            max_positions=longest,
            embedding_size=None if table == sizes["hidden_size"] else table,
            norm_first=config.flag("do_layer_norm_before", True),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        """125M, 350M and 6.7B."""
        return [
            cls.sized(12, 768, 3072, 12, 12, 50272, 2048),
            cls.sized(24, 1024, 4096, 16, 16, 50272, 2048, embedding_size=512, norm_first=False, max_positions=2048),
            cls.sized(32, 4096, 16384, 32, 32, 50272, 2048),
        ]

    def problem(self) -> str | None:
        return even_heads_problem(self)

    def build(self) -> Model:
        plain, length, hidden = super().build(), self.seq_length, self.hidden_size
        last_norm = plain.before_head if self.norm_first else ()
        if (narrow := self.embedding_size) is None:
            return replace(plain, before_head=last_norm)
        return replace(
            plain,
            after_embedding=(Dense(length=length, hidden=narrow, outputs=hidden),),
            before_head=(*last_norm, Dense(length=length, hidden=hidden, outputs=narrow)),
            head=replace(plain.head, hidden=narrow),
        )

    def embedding(self) -> Embedding:
        plain = super().embedding()
        positions = plain.positions + _UNUSED_POSITIONS
        return replace(plain, width=self.embedding_size, positions=positions, position_offset=_UNUSED_POSITIONS)

    def layer(self, attention: Block, mlp: Mlp) -> Layer:
        return super().layer(attention, mlp) if self.norm_first else (attention, self.norm(), mlp, self.norm())

    def attention(self) -> Attention:
        bias = self.attention_bias is not False
        return replace(super().attention(), qkv_bias=bias, bias=bias)

    def mlp(self) -> Mlp:
        return replace(super().mlp(), bias=self.mlp_bias is not False)

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | stated(
            ffn_dim=self.ffn_hidden_size,
            activation_function=self.activation_or("relu"),
            enable_bias=self.mlp_bias,
            word_embed_proj_dim=self.embedding_size,
            do_layer_norm_before=self.norm_first,
            dropout=0.0,
        )
