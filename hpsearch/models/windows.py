"""What the architectures with sliding windows have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.models.blocks import Attention, Block
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.llama import LlamaLike
from hpsearch.models.pattern import Pattern

FULL, SLIDING = "full_attention", "sliding_attention"
_EVERY_LAYER = Pattern(repeated=(SLIDING,))


@dataclass(frozen=True, kw_only=True)
class Windowed(LlamaLike):
    sliding_window: int | None = None
    window_pattern: Pattern = _EVERY_LAYER

    def with_windows_of(self, config: ConfigJson, usual: Pattern) -> Self:
        return replace(
            self,
            sliding_window=config.optional("sliding_window", 4096),
            window_pattern=config.pattern("layer_types", (FULL, SLIDING), self.num_layers, usual),
        )

    @property
    def full_attention_layers(self) -> tuple[int, ...]:
        """The full-attention layers as stored trials record them, over the config's depth or the model's if greater."""
        depth = max(self.num_layers if self.sliding_window else 0, self.window_pattern.listed)
        types = self.window_pattern.spelled_out(depth)
        return tuple(layer for layer, name in enumerate(types) if name == FULL)

    def attentions(self) -> Sequence[Block]:
        by_type = {FULL: self.attention(), SLIDING: self.windowed_attention().at_length(self.seq_length)}
        return [by_type[name] for name in self._layer_types()]

    def windowed_attention(self) -> Attention:
        return replace(self.attention(), window=self.sliding_window)

    def window_keys(self) -> dict[str, Any]:
        """The window's keys, for a config class that takes the type of each layer."""
        return {"sliding_window": self.sliding_window, "layer_types": list(self._layer_types())}

    def _layer_types(self) -> tuple[str, ...]:
        return self.window_pattern.spelled_out(self.num_layers) if self.sliding_window else (FULL,) * self.num_layers
