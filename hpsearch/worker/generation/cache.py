"""A KV cache that allocates its memory once. transformers' own would copy all that it holds for each new token."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from hpsearch.core.model import Model

_KEYWORDS = ("cache", "past_key_values", "layer_past")


def cache_keyword(layer: nn.Module) -> str:
    """Returns the name of a layer's cache argument, which varies by family and release.

    A wrong one is silently ignored.
    """
    parameters = inspect.signature(layer.forward).parameters
    for keyword in _KEYWORDS:
        if keyword in parameters:
            return keyword
    raise TypeError(f"{type(layer).__name__} takes a KV cache under none of the names {', '.join(_KEYWORDS)}")


class _Layer(DynamicLayer):
    def __init__(self, spare: int, window: int | None = None) -> None:
        """The cache has room for `spare` tokens beyond those of its first update."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._spare, self._window, self._length = spare, window, 0
        self._stores: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rows, heads, tokens, width = key_states.shape
        if not self._stores:
            self._stores = [key_states.new_empty(rows, heads, tokens + self._spare, width) for _ in range(2)]
        for store, states in zip(self._stores, (key_states, value_states), strict=True):
            store[:, :, self._length : self._length + tokens] = states
        self._length += tokens
        return self._show(self._window if tokens == 1 else None)  # a longer query comes with a window mask

    def follow(self, parents: Tensor) -> None:
        """Gives each beam the cached past of the beam that it continues."""
        for at, store in enumerate(self._stores):
            if len(parents) > len(store):
                self._stores[at] = store.index_select(0, parents)
            elif self._spare:  # otherwise it holds the prompt alone, which all beams share
                store[:, :, : self._length] = store[parents, :, : self._length]
        if self._stores:
            self._show(None)

    def _show(self, window: int | None) -> tuple[Tensor, Tensor]:
        start = max(self._length - (window or self._length), 0)
        keys, values = (store[:, :, start : self._length] for store in self._stores)
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values


class KvCache:
    """The KV cache of one group of prompts. Only the layers that a rank runs take memory."""

    def __init__(self, model: Model, output_len: int) -> None:
        own = [_Layer(output_len - 1, model.window_of(n)) for n in range(model.num_decoder_layers or model.num_layers)]
        crossing = [_Layer(0) for _ in range(model.num_decoder_layers)]
        self._layers = [*own, *crossing]
        cache = Cache(layers=[*own])
        self.whole = EncoderDecoderCache(cache, Cache(layers=[*crossing])) if crossing else cache

    def follow(self, parents: Tensor) -> None:
        for layer in self._layers:
            layer.follow(parents)
