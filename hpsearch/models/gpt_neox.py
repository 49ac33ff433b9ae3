"""GPT-NeoX and Pythia: GPT-3 with RoPE on part of each head, and attention in parallel with the MLP."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.model import Layer
from hpsearch.models.blocks import Attention, Block, Mlp
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.transformer import Transformer, even_heads_problem, stated


@dataclass(frozen=True, kw_only=True)
class GptNeox(Transformer):
    family: str = "gpt_neox"
    model_type = "gpt_neox"
    modules = Modules(
        embedding="gpt_neox.embed_in",
        rotary="gpt_neox.rotary_emb",
        stack="gpt_neox.layers",
        before_head=("gpt_neox.final_layer_norm",),
        norms=("*_layernorm",),
        blocks=("attention", "mlp"),
        # The fused projection is laid out head by head, so it can be sharded as it is.
        columns=("attention.query_key_value", "mlp.dense_h_to_4h"),
        rows=("attention.dense", "mlp.dense_4h_to_h"),
        lora_targets={
            "query_key_value": ("qkv",),
            "dense": ("out",),
            "dense_h_to_4h": ("up",),
            "dense_4h_to_h": ("down",),
        },
    )

    tied_embeddings: bool = False
    attention_bias: bool | None = None
    parallel_residual: bool = False  # attention and the MLP read the same input
    rotary_share: float = 1.0  # the fraction of each head that RoPE rotates

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        longest = config.whole("max_position_embeddings", 2048)
        return cls(
            **config.sizes(ffn=config.required("intermediate_size"), longest=longest, tied=False),
            attention_bias=config.flag("attention_bias", True),
            activation=config.activation("hidden_act", "gelu"),
            parallel_residual=config.flag("use_parallel_residual", True),
            rotary_share=config.rope("partial_rotary_factor", "rotary_pct", 0.25, most=1),
            rope_theta=config.rope("rope_theta", "rotary_emb_base", 1e4),
            norm_eps=config.positive("layer_norm_eps"),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        """OpenCALM-Large, Pythia-6.9B and GPT-NeoX-20B."""
        return [
            cls.sized(24, 1536, 6144, 16, 16, 52096, 2048),
            cls.sized(32, 4096, 16384, 32, 32, 50432, 2048, parallel_residual=True, rotary_share=0.25),
            cls.sized(44, 6144, 24576, 64, 64, 50432, 2048, parallel_residual=True, rotary_share=0.25),
        ]

    def problem(self) -> str | None:
        return even_heads_problem(self)

    def layer(self, attention: Block, mlp: Mlp) -> Layer:
        return self.norm(), attention, replace(self.norm(), shares_input=self.parallel_residual), mlp

    def attention(self) -> Attention:
        bias = self.attention_bias is not False
        return replace(
            super().attention(), rotary=self.rotary_share, rotates_views=True, qkv_bias=bias, bias=bias, dropout=False
        )

    def mlp(self) -> Mlp:
        return replace(super().mlp(), dropout=False)

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | stated(
            intermediate_size=self.ffn_hidden_size,
            hidden_act=self.activation_or("gelu"),
            rotary_emb_base=self.rope_theta,
            rotary_pct=self.rotary_share,
            layer_norm_eps=self.norm_eps,
            attention_bias=self.attention_bias,
            use_parallel_residual=self.parallel_residual,
        )
