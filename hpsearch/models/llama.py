"""Llama 3: RMSNorm, RoPE, grouped-query attention, a gated MLP, no biases and an untied head."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.models.blocks import Attention, Mlp, Norm
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.transformer import Transformer, stated

_STATIC_SCALINGS = ("linear", "llama3", "yarn")  # the others branch on the positions, which a trace cannot follow
# Layers, hidden size, FFN size, heads and KV heads. The 8b, 70b and 405b rows are Meta's; the rest fill the gaps.
_SHAPES = (
    (2, 64, 256, 2, 2),
    (4, 256, 1024, 4, 2),
    (8, 512, 2048, 8, 4),
    (12, 1024, 4096, 16, 8),
    (16, 2048, 8192, 32, 8),
    (28, 3072, 8192, 24, 8),
    (32, 4096, 14336, 32, 8),
    (40, 5120, 17920, 40, 8),
    (60, 6144, 21504, 48, 8),
    (80, 8192, 28672, 64, 8),
    (96, 12288, 43008, 96, 8),
    (126, 16384, 53248, 128, 8),
    (160, 24576, 86016, 192, 16),
)


@dataclass(frozen=True, kw_only=True)
class LlamaLike(Transformer):
    """The base of Llama and its relatives, which share its blocks, config keys and module names."""

    modules = Modules(
        embedding="model.embed_tokens",
        rotary="model.rotary_emb",
        stack="model.layers",
        before_head=("model.norm",),
        norms=("*_layernorm",),
        blocks=("self_attn", "mlp"),
        columns=("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"),
        rows=("self_attn.o_proj", "mlp.down_proj"),
        head_norms=("self_attn.[qk]_norm",),
        lora_targets={
            **{"q_proj": ("q",), "k_proj": ("k",), "v_proj": ("v",), "o_proj": ("out",)},
            **{"gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",)},
        },
        usual_lora_targets=("q_proj", "v_proj"),
    )

    tied_embeddings: bool = False
    gated_mlp: bool = True
    attention_bias: bool | None = None
    mlp_bias: bool | None = None

    @classmethod
    def read_common(
        cls,
        config: ConfigJson,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        longest: int = 32768,
        rope_theta: float = 1e4,
        norm_eps: float | None = None,
    ) -> Self:
        """Reads the keys that all of these families have, given one family's defaults."""
        longest = config.longest(longest)
        sizes = config.sizes(ffn=config.required("intermediate_size"), longest=longest, tied=cls.tied_embeddings)
        sizes["num_kv_heads"] = config.optional("num_key_value_heads", kv_heads, WIDEST) or sizes["num_heads"]
        return cls(
            **sizes,
            head_size=config.optional("head_dim", head_dim, WIDEST),
            activation=config.activation("hidden_act", "silu"),
            rope_theta=config.rope("rope_theta", "rope_theta", rope_theta),
            rope_scaling=config.rope_scaling(),
            norm_eps=config.positive("rms_norm_eps", norm_eps),
        )

    def problem(self) -> str | None:
        if self.head_dim % 2:
            return f"A head size of {self.head_dim} is not allowed: rotary positions need an even number."
        return None

    def norm(self) -> Norm:
        return replace(super().norm(), rms=True)

    def head_norm(self) -> Norm:
        """The norm for attention that normalises each head of its queries and keys."""
        return replace(self.norm(), hidden=self.head_dim)

    def attention(self) -> Attention:
        bias = bool(self.attention_bias)
        return replace(super().attention(), rotary=1, qkv_bias=bias, bias=bias, dropout=False)

    def mlp(self) -> Mlp:
        return replace(super().mlp(), bias=bool(self.mlp_bias), dropout=False)

    def transformers_keys(self) -> dict[str, Any]:
        scaling = self.rope_scaling if self.rope_scaling and self.rope_scaling.kind in _STATIC_SCALINGS else None
        return super().transformers_keys() | stated(
            rope_scaling=scaling and {"rope_type": scaling.kind, **scaling.settings},
            intermediate_size=self.ffn_hidden_size,
            num_key_value_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            hidden_act=self.activation_or("silu"),
            rope_theta=self.rope_theta,
            rms_norm_eps=self.norm_eps,
            attention_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
        )


@dataclass(frozen=True, kw_only=True)
class Llama(LlamaLike):
    family: str = "llama"
    model_type = "llama"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return replace(
            cls.read_common(config, longest=2048),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls.sized(*row, 128256, 8192, rope_theta=5e5, norm_eps=1e-5) for row in _SHAPES]
