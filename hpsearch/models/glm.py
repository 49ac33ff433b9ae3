"""GLM-4.5: DeepSeek-V3's experts and multi-token prediction, with grouped-query attention and partial RoPE."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.models.blocks import Attention, Router
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.deepseek import DeepseekExperts, dense_first
from hpsearch.models.sparse import grouped_router


@dataclass(frozen=True, kw_only=True)
class Glm4Moe(DeepseekExperts):
    family: str = "glm4_moe"
    model_type = "glm4_moe"

    rotary_share: float = 0.5
    norms_heads: bool = False

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, kv_heads=8, longest=131072, norm_eps=1e-5)
        return replace(
            shape.with_experts_of(config, count=128, per_token=8, width=1408, shared=1, dense_layers=1, mtp=1),
            router=grouped_router(config, 1, 1, 1),
            rotary_share=config.rotary_share(0.5),
            norms_heads=config.flag("use_qk_norm", False),
            attention_bias=config.flag("attention_bias", False),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        router = Router(score="sigmoid", balancing_bias=True, in_fp32=True)
        air = cls.sized(46, 4096, 1408, 96, 8, 151552, 4096, head_size=128, attention_bias=True, rope_theta=1e6)
        air = replace(air, num_experts=128, experts_per_token=8, shared_experts=1, dense_ffn_size=10944, router=router)
        air = replace(air, mlp_pattern=dense_first(1), mtp_layers=1, norm_eps=1e-5)
        full = replace(
            air, num_layers=92, hidden_size=5120, ffn_hidden_size=1536, dense_ffn_size=12288, num_experts=160
        )
        return [air, replace(full, mlp_pattern=dense_first(3), router=replace(router, scale=2.5), norms_heads=True)]

    def attention(self) -> Attention:
        norm = self.head_norm() if self.norms_heads else None
        return replace(super().attention(), bias=False, rotary=self.rotary_share, head_norm=norm)

    def transformers_keys(self) -> dict[str, Any]:
        own = {"partial_rotary_factor": self.rotary_share, "use_qk_norm": self.norms_heads}
        return super().transformers_keys() | own
