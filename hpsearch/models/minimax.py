"""MiniMax-M2: experts in every layer, and query and key norms that each span all heads."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_PREDICTION_LAYERS
from hpsearch.models.blocks import Attention, Router
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.sparse import Sparse

_ROUTER = Router(score="sigmoid", balancing_bias=True)


@dataclass(frozen=True, kw_only=True)
class MinimaxM2(Sparse):
    family: str = "minimax_m2"
    model_type = "minimax_m2"
    modules = replace(Sparse.modules, trains_whole=True)

    router: Router = _ROUTER
    rotary_share: float = 1.0

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, kv_heads=8, head_dim=128, longest=196608, rope_theta=5e6, norm_eps=1e-6)
        rotated = min(config.whole("rotary_dim", shape.head_dim, WIDEST), shape.head_dim)
        further = config.whole("num_mtp_modules", 0, MOST_PREDICTION_LAYERS, least=0)
        return replace(
            shape,
            **cls.experts_of(config, 256, 8),
            rotary_share=config.rotary_share(rotated / shape.head_dim),
            mtp_layers=further * config.flag("use_mtp", False),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        shape = cls.sized(62, 3072, 1536, 48, 8, 200064, 4096, head_size=128, num_experts=256, experts_per_token=8)
        return [replace(shape, rotary_share=0.5, rope_theta=5e6, norm_eps=1e-6)]

    def attention(self) -> Attention:
        return replace(super().attention(), rotary=self.rotary_share, head_norm=self.head_norm(), norms_all_heads=True)

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | {"partial_rotary_factor": self.rotary_share}
