"""Multi-head latent attention (MLA): keys and values, and perhaps queries, pass through a narrow latent."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from hpsearch.core.operations import Matmul, Operation, Pointwise, Recomputed, Slice
from hpsearch.core.options import LAYERNORM, MLA_UP_PROJ
from hpsearch.models.blocks.attention import Attention
from hpsearch.models.blocks.tokenwise import Norm


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`head_dim` includes the rotary part of a query or key. `qkv_bias` refers to the projections to the latents.

    TP splits the heads. Every rank holds a full copy of the projections to the latents, and of the KV cache.
    """

    query_rank: int | None  # None if queries are projected directly from the input
    kv_rank: int
    value_dim: int
    latent_norm: Norm

    @property
    def rotary_dim(self) -> int:
        """The width of the part of a key that all heads share, and that RoPE rotates."""
        return round(self.rotary * self.head_dim)

    @property
    def recomputable(self) -> int:
        return super().recomputable | LAYERNORM | MLA_UP_PROJ

    def scratch_bytes(self, part: Slice) -> float:
        return super().scratch_bytes(part) + self._projected_up_bytes(part) * bool(part.recompute & MLA_UP_PROJ)

    def at_length(self, length: int) -> Self:
        return replace(super().at_length(length), latent_norm=self.latent_norm.at_length(length))

    def parameters(self, part: Slice) -> float:
        down = (self.hidden + self.qkv_bias) * self._latent_width
        query, key_and_value = self._up_widths(part)
        up = (self.query_rank or self.hidden) * query + self.kv_rank * key_and_value
        out = self.hidden * (self.heads / part.tp * self.value_dim + self.bias)
        return down + up + out + sum(norm.parameters(part) for norm in self._latent_norms)

    def cache_bytes(self, part: Slice, tokens: float, windowed: bool = True) -> float:
        return part.mbs * tokens * (self.kv_rank + self.rotary_dim) * part.element_bytes

    @property
    def _value_share(self) -> float:
        return self.value_dim / self.head_dim

    @property
    def _latent_width(self) -> int:
        return (self.query_rank or 0) + self.kv_rank + self.rotary_dim

    @cached_property
    def _latent_norms(self) -> list[Norm]:
        return [replace(self.latent_norm, hidden=rank) for rank in (self.query_rank, self.kv_rank) if rank]

    def _up_widths(self, part: Slice) -> tuple[float, float]:
        heads = self.heads / part.tp
        return heads * self.head_dim, heads * (self.head_dim - self.rotary_dim + self.value_dim)

    def _at_latents(self, part: Slice) -> Slice:
        """A trainer that does not keep gathered inputs gathers the latents instead, which are narrower."""
        return part.but(sequence_parallel=False) if part.profile.keeps_gathered_inputs else part

    def _projecting(self, part: Slice) -> list[Operation]:
        rows, tokens = self._at_latents(part), part.tokens(self.length)
        query, key_and_value = self._up_widths(part)
        gathered = self._latent_width + (0 if self.query_rank else self.hidden)
        entering = self if part.profile.keeps_gathered_inputs else replace(self, hidden=gathered)
        downs = filter(None, (self.query_rank, self.kv_rank + self.rotary_dim))
        up: list[Operation] = [
            Matmul(tokens, query, self.query_rank or self.hidden),
            Matmul(tokens, key_and_value, self.kv_rank),
            Pointwise(tokens * 2 * query * part.element_bytes, (2, 2), (3, 4)),  # each head gets its rotary part
        ]
        return [
            *self._normed_again(part),
            *(Matmul(rows.residual_tokens(self.length), width, self.hidden) for width in downs),
            *(operation for norm in self._latent_norms for operation in norm.operations(rows)),
            *entering._enter_tensor_parallel(part),
            *up,
            *map(Recomputed, up * bool(part.recompute & MLA_UP_PROJ)),
        ]

    def _projected_up_bytes(self, part: Slice) -> float:
        """The bytes of the queries, keys and values after the up-projection."""
        widths = self.heads / part.tp * (2 * self.head_dim + self.value_dim)
        return part.tokens(self.length) * widths * part.element_bytes

    def _saved_by_projections(self, part: Slice) -> float:
        rows = self._at_latents(part)
        latents = sum(norm.saved_bytes(rows) + norm.residual_bytes(rows) for norm in self._latent_norms)
        query, value = self._up_widths(part)[0], self.heads / part.tp * self.value_dim
        heads = 2 * (query + value)
        if self._is_flash(part) and not part.profile.flexible_attention:  # values and outputs are padded to a key
            heads = 4 * query + value
        inputs = 0 if part.recompute & LAYERNORM else self._saved_input_bytes(part)
        freed = self._projected_up_bytes(part) if part.recompute & MLA_UP_PROJ else 0
        return inputs + latents + part.tokens(self.length) * heads * part.element_bytes - freed
