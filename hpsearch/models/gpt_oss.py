"""gpt-oss: attention sinks, a short window in every second layer, and experts with biases and a clamped gate."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.models.blocks import Attention, Mlp, Norm, RopeScaling, Router
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.sparse import Sparse, every
from hpsearch.models.windows import FULL, SLIDING, Windowed

_EVERY_SECOND = every(2, FULL, SLIDING)
_YARN = RopeScaling(
    kind="yarn",
    text='{"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096, '
    '"truncate": false}',
)


@dataclass(frozen=True, kw_only=True)
class GptOss(Sparse, Windowed):
    family: str = "gpt_oss"
    model_type = "gpt_oss"
    modules = replace(Sparse.modules, trains_whole=True)

    clamp: float = 7.0

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, kv_heads=8, head_dim=64, longest=131072, rope_theta=1.5e5, norm_eps=1e-5)
        states_rope = config.values.get("rope_scaling") or config.values.get("rope_parameters")
        return replace(
            shape.with_windows_of(config.with_defaults(sliding_window=128), _EVERY_SECOND),
            **cls.experts_of(config, 128, 4),
            attention_bias=config.flag("attention_bias", True),
            rope_scaling=shape.rope_scaling if states_rope else _YARN,
            clamp=config.positive("swiglu_limit") or cls.clamp,
            router=Router(bias=True),
            activation=None,
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        small = cls.sized(24, 2880, 2880, 64, 8, 201088, 4096, head_size=64, num_experts=32, experts_per_token=4)
        small = replace(small, attention_bias=True, router=Router(bias=True), norm_eps=1e-5, rope_theta=1.5e5)
        small = replace(small, rope_scaling=_YARN, sliding_window=128, window_pattern=_EVERY_SECOND)
        return [small, replace(small, num_layers=36, num_experts=128)]

    def norm(self) -> Norm:
        return replace(super().norm(), saves_wide=True)

    def attention(self) -> Attention:
        return replace(super().attention(), sinks=True)

    def mlp(self) -> Mlp:
        """The activation is always quick_gelu, whatever the config says."""
        return replace(super().mlp(), bias=True, activation="quick_gelu", clamp=self.clamp)

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | self.window_keys() | {"swiglu_limit": float(self.clamp)}
