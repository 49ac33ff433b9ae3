"""The vision transformer of a multimodal model, and the projector from its output to the language model."""

import json
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from hpsearch.models.blocks import Attention, Block, Dense, Mlp, Norm, VisionTower, Weights


@dataclass(frozen=True, kw_only=True)
class Vision:
    config: str  # the keys of the config.json that describe it, as JSON
    depth: int
    width: int
    ffn_size: int
    heads: int
    patch_values: int  # the pixels of one patch, times their channels and frames
    patches_per_token: int
    tokens_per_image: int | None = None  # None if it accepts images of any size
    extra_patches: int = 0  # per image, such as a class token
    rotary: bool = True
    is_like_llama: bool = False  # with RMSNorm and a gated MLP
    window: int | None = None  # the patches in an attention window, in all layers but the global ones
    global_layers: tuple[int, ...] = ()
    projector: tuple[int, ...]  # the widths of an image token through the projector, except the final one
    # The last projection's sizes, if they do not match its neighbours, as happens with transformers' defaults.
    last_inputs: int | None = None
    last_outputs: int | None = None
    projectors: int = 1  # any after the first feed the outputs of earlier layers to the language model
    projector_bias: bool = True
    small_parameters: int  # parameters outside its layers that need no matmul: positions, biases and norms

    @property
    def keys(self) -> dict[str, Any]:
        return dict(json.loads(self.config))

    def tower(self, image_tokens: int, length: int, hidden: int) -> VisionTower:
        """Builds the tower. If images may have any size, each sample is assumed to have one image."""
        tokens = self.tokens_per_image or max(image_tokens, 1)
        patches = tokens * self.patches_per_token
        last = self.last_inputs or self.projector[-1], self.last_outputs or hidden
        projector = [
            Dense(length=tokens, hidden=inputs, outputs=outputs, activated=self.projector_bias)
            for inputs, outputs in (*pairwise(self.projector), last)
        ]
        blocks = (
            Dense(length=patches, hidden=self.patch_values, outputs=self.width),
            Weights(length=patches, hidden=self.width, count=self.small_parameters),
            *self._layers(patches + self.extra_patches),
            *projector * self.projectors,
        )
        return VisionTower(length=length, hidden=hidden, blocks=blocks, images=math.ceil(image_tokens / tokens))

    def _layers(self, patches: int) -> list[Block]:
        common: dict[str, Any] = {"length": patches, "hidden": self.width, "bias": True, "dropout": False}
        norm = Norm(length=patches, hidden=self.width, rms=self.is_like_llama)
        heads: dict[str, Any] = {"heads": self.heads, "kv_heads": self.heads, "head_dim": self.width // self.heads}
        everywhere = Attention(**common | heads, qkv_bias=True, rotary=self.rotary, causal=False)
        nearby = replace(everywhere, chunk=self.window).at_length(patches)
        mlp = Mlp(**common, width=self.ffn_size, gated=self.is_like_llama)
        attentions = (everywhere if layer in self.global_layers else nearby for layer in range(self.depth))
        return [block for attention in attentions for block in (norm, attention, norm, mlp)]
