"""Qwen2, which is Llama with biases on queries, keys and values, and Qwen3, which normalises each head instead."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_LAYERS
from hpsearch.models.blocks import Attention
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.pattern import Pattern
from hpsearch.models.windows import FULL, SLIDING, Windowed

# Layers, hidden size, FFN size, heads, KV heads and vocabulary. From 0.5B to 72B these are Qwen2's and Qwen2.5's own.
_SHAPES = (
    (2, 64, 256, 2, 2, 151936),
    (8, 512, 2816, 8, 2, 151936),
    (24, 896, 4864, 14, 2, 151936),
    (28, 1536, 8960, 12, 2, 151936),
    (36, 2048, 11008, 16, 2, 151936),
    (28, 3584, 18944, 28, 4, 152064),
    (48, 5120, 13824, 40, 8, 152064),
    (64, 5120, 27648, 40, 8, 152064),
    (80, 8192, 29568, 64, 8, 152064),
    (126, 16384, 53248, 128, 8, 152064),
)
_WIDEST_TIED = 2048
# Layers, hidden size, FFN size and heads of Qwen3 from 0.6B to 32B. All have 8 KV heads, and heads of 128.
_QWEN3_SHAPES = (
    (28, 1024, 3072, 16),
    (28, 2048, 6144, 16),
    (36, 2560, 9728, 32),
    (36, 4096, 12288, 32),
    (40, 5120, 17408, 40),
    (64, 5120, 25600, 64),
)
_WIDEST_TIED_QWEN3 = 2560


class _Qwen(Windowed):
    """If sliding windows are enabled, they apply to the upper layers."""

    def with_any_windows_of(self, config: ConfigJson) -> Self:
        if not config.flag("use_sliding_window", False):
            return self
        lowest = config.whole("max_window_layers", 28, MOST_LAYERS, least=0)
        return self.with_windows_of(config, Pattern(first=(FULL,) * lowest, repeated=(SLIDING,)))

    def transformers_keys(self) -> dict[str, Any]:
        switch = {"use_sliding_window": self.sliding_window is not None}
        return super().transformers_keys() | self.window_keys() | switch


@dataclass(frozen=True, kw_only=True)
class Qwen2(_Qwen):
    family: str = "qwen2"
    model_type = "qwen2"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return cls.read_common(config, kv_heads=32).with_any_windows_of(config)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls.sized(*row, 4096, tied_embeddings=row[1] <= _WIDEST_TIED, rope_theta=1e6) for row in _SHAPES]

    def attention(self) -> Attention:
        return replace(super().attention(), qkv_bias=True)


@dataclass(frozen=True, kw_only=True)
class Qwen3(_Qwen):
    family: str = "qwen3"
    model_type = "qwen3"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, kv_heads=32, head_dim=128)
        return replace(shape, attention_bias=config.flag("attention_bias", False)).with_any_windows_of(config)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        shapes = [
            cls.sized(*row, 8, 151936, 4096, tied_embeddings=row[1] <= _WIDEST_TIED_QWEN3, rope_theta=1e6)
            for row in _QWEN3_SHAPES
        ]
        return [shape if shape.head_dim == 128 else replace(shape, head_size=128) for shape in shapes]

    def attention(self) -> Attention:
        return replace(super().attention(), head_norm=self.head_norm())
