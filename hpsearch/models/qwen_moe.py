"""Qwen3-MoE: Qwen3's attention, and many small experts in all layers or in some."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_LAYERS
from hpsearch.models.blocks import Attention, Router
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.sparse import DENSE, SPARSE, Sparse, every
from hpsearch.models.windows import Windowed

ROUTER = Router(balancing_loss=0.001)


@dataclass(frozen=True, kw_only=True)
class QwenExperts(Sparse):
    """Reads Qwen's config keys for experts, and adds its norm on each head."""

    experts_keys = ("num_experts", "num_local_experts")

    def with_experts_of(self, config: ConfigJson, *, count: int, per_token: int, width: int, normalized: bool) -> Self:
        step = every(config.whole("decoder_sparse_step", 1, MOST_LAYERS), SPARSE, DENSE)
        pattern = step.except_at(config.numbers("mlp_only_layers", ()), DENSE, self.num_layers)
        return replace(
            self,
            **self.experts_of(config, count, per_token),
            dense_ffn_size=self.ffn_hidden_size,
            ffn_hidden_size=config.whole("moe_intermediate_size", width),
            mlp_pattern=pattern,
            router=Router(
                normalized=config.flag("norm_topk_prob", normalized),
                balancing_loss=config.coefficient("router_aux_loss_coef", ROUTER.balancing_loss),
            ),
        )

    def attention(self) -> Attention:
        return replace(super().attention(), head_norm=self.head_norm())

    def transformers_keys(self) -> dict[str, Any]:
        experts = {
            "intermediate_size": self.dense_ffn_size,
            "moe_intermediate_size": self.ffn_hidden_size,
            "mlp_only_layers": self.layers_that_are(DENSE),
            "norm_topk_prob": self.router.normalized,
        }
        return super().transformers_keys() | (experts if self.num_experts else {})


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(QwenExperts, Windowed):
    family: str = "qwen3_moe"
    model_type = "qwen3_moe"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config.with_defaults(intermediate_size=6144), kv_heads=4, norm_eps=1e-6)
        return replace(
            shape.with_experts_of(config, count=128, per_token=8, width=768, normalized=False),
            attention_bias=config.flag("attention_bias", False),
            sliding_window=config.optional("sliding_window", 4096)
            if config.flag("use_sliding_window", False)
            else None,
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        common: dict[str, Any] = {"head_size": 128, "num_experts": 128, "experts_per_token": 8, "router": ROUTER}
        common |= {"rope_theta": 1e6, "norm_eps": 1e-6}
        return [
            cls.sized(48, 2048, 768, 32, 4, 151936, 4096, dense_ffn_size=6144, **common),
            cls.sized(94, 4096, 1536, 64, 4, 151936, 4096, dense_ffn_size=12288, **common),
        ]

    def transformers_keys(self) -> dict[str, Any]:
        window = {"use_sliding_window": self.sliding_window is not None, "sliding_window": self.sliding_window}
        return super().transformers_keys() | window
