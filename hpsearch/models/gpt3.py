"""GPT-3: LayerNorm, learned positions, biases, a GELU MLP four times as wide as the model, and a tied head."""

from dataclasses import dataclass
from typing import Any, Self

from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.modules import Modules
from hpsearch.models.transformer import Transformer, even_heads_problem, stated

# Layers, hidden size and heads. Up to a trillion parameters these follow the GPT-3 and Megatron papers.
_SHAPES = (
    (2, 64, 2),
    (4, 256, 4),
    (6, 512, 8),
    (12, 768, 12),
    (24, 1024, 16),
    (24, 1536, 16),
    (24, 2048, 16),
    (32, 2560, 32),
    (24, 4096, 32),
    (32, 4096, 32),
    (40, 5120, 40),
    (44, 6144, 48),
    (48, 7168, 56),
    (48, 8192, 64),
    (60, 10240, 80),
    (96, 12288, 96),
    (96, 16384, 128),
    (105, 20480, 128),
    (128, 25600, 160),
)


@dataclass(frozen=True, kw_only=True)
class Gpt3(Transformer):
    family: str = "gpt3"
    model_type = "gpt2"  # GPT-2 has the same blocks
    modules = Modules(
        embedding="transformer.wte",
        positions="transformer.wpe",
        stack="transformer.h",
        before_head=("transformer.ln_f",),
        norms=("ln_?",),
        blocks=("attn", "mlp"),
        columns=("attn.c_attn", "mlp.c_fc"),
        rows=("*.c_proj",),
        divided_by_tp=("attn.split_size",),  # a rank reads its slice of c_attn as its own queries, keys and values
        lora_targets={"c_attn": ("qkv",), "c_proj": ("out", "down"), "c_fc": ("up",)},
    )

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        config.insist("add_cross_attention", False)
        longest = config.whole("n_positions", 1024)
        ffn = config.whole("n_inner", 4 * config.required("n_embd", WIDEST))
        return cls(
            **config.sizes(layers="n_layer", hidden="n_embd", heads="n_head", ffn=ffn, longest=longest, tied=True),
            activation=config.activation("activation_function", "gelu_new"),
            max_positions=longest,
            norm_eps=config.positive("layer_norm_epsilon"),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls.sized(layers, hidden, 4 * hidden, heads, heads, 51200, 2048) for layers, hidden, heads in _SHAPES]

    def problem(self) -> str | None:
        return even_heads_problem(self)

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | stated(
            n_inner=self.ffn_hidden_size,
            activation_function=self.activation_or("gelu_new"),
            layer_norm_epsilon=self.norm_eps,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
        )
