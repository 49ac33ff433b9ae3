"""Self-attention and cross-attention, with or without a flash kernel."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.operations import Exchange, FlashAttention, Matmul, Operation, Pointwise, Recomputed, Slice
from hpsearch.core.options import CORE_ATTN
from hpsearch.core.profile import Profile
from hpsearch.models.blocks.base import Branch
from hpsearch.models.blocks.tokenwise import Norm


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """A model's RoPE scaling. It affects neither time nor memory, but a launch file must set it."""

    kind: str  # transformers' rope_type, such as llama3 or yarn
    text: str  # its settings under transformers' names, as JSON

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.text))


@dataclass(frozen=True, kw_only=True)
class Attention(Branch):
    """Multi-head or grouped-query attention. `bias` refers to the output projection."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    rotary: float = 0  # the fraction of each head that RoPE rotates
    rope_theta: float | None = None  # None means the trainer's default
    rope_scaling: RopeScaling | None = None
    score_scale: float | None = None  # set if the scale is not 1 / sqrt(head_dim)
    tunes_temperature: bool = False  # queries are scaled up with their position, as in Llama 4
    causal: bool = True
    window: int | None = None  # the sliding window in tokens, if it is shorter than the sequence
    chunk: int | None = None  # the chunk size in tokens, if a query sees only its own chunk
    memory_length: int | None = None  # for cross-attention, the length of the encoder's sequence
    head_norm: Norm | None = None  # applied to each head of the queries and of the keys
    norms_all_heads: bool = False  # head_norm spans all heads at once, so TP ranks must all-reduce its sums
    output_gate: bool = False  # a second projection, as wide as the queries, gates the heads' output
    sinks: bool = False  # each head has a learned score for attending to nothing
    position_bias: bool = False  # a learned bias on the scores
    capped: bool = False  # the scores are soft-capped with tanh
    has_flash_kernel: bool = True
    rotates_views: bool = False  # RoPE acts on views of one fused projection, which the values then keep alive

    def sizes(self) -> dict[str, int]:
        optional = {"window": self.window, "memory_length": self.memory_length}
        heads = {"num_heads": self.heads, "num_kv_heads": self.kv_heads, "head_dim": self.head_dim}
        return heads | {name: size for name, size in optional.items() if size}

    def at_length(self, length: int) -> Self:
        window, chunk = (span if span and span < length else None for span in (self.window, self.chunk))
        norm = self.head_norm and self.head_norm.at_length(length)
        return replace(self, length=length, window=window, chunk=chunk, head_norm=norm)

    def tp_refusal(self, tp: int, profile: Profile) -> str | None:
        if self.heads % tp:
            return f"TP {tp} does not divide the {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"TP {tp} is neither a divisor nor a multiple of the {self.kv_heads} KV heads"
        if self.kv_heads % tp and not profile.copies_kv_heads:
            return f"TP {tp} exceeds the {self.kv_heads} KV heads, and {profile.name} cannot replicate them"
        return None

    def cp_refusal(self, cp: int, tp: int, flash_attention: bool) -> str | None:
        if not flash_attention:
            return "context parallelism needs flash attention"
        return self._sequence_refusal(cp)

    @property
    def recomputable(self) -> int:
        return CORE_ATTN

    def parameters(self, part: Slice) -> float:
        query, key = self._widths(part)
        projected = query * (1 + self.output_gate) + 2 * key
        biases = self.qkv_bias * projected + self.bias * self.hidden + self.sinks * self.heads / part.tp
        norms = [norm if self.norms_all_heads else self.head_norm for norm, _ in self._head_norms(part)]
        return self.hidden * (projected + query) + biases + sum(norm.parameters(part) for norm in norms if norm)

    def operations(self, part: Slice) -> list[Operation]:
        query, key = self._widths(part)
        tokens, operations = part.tokens(self.length), self._projecting(part)
        if self.rotary:
            size = tokens * (query + key) * part.element_bytes * self.rotary
            fused = "rotary" in part.profile.fused
            operations.append(Pointwise(size, (2, 2), (2, 2)) if fused else Pointwise(size, (10, 14), (10, 16)))
        if part.cp > 1:  # keys and values go round the ring, and in backward their gradients follow them
            size = part.tokens(self._key_length) * part.cp * key * (1 + self._value_share) * part.element_bytes
            operations.append(Exchange("cp", size, ("all_gather",), ("all_gather", "reduce_scatter")))
        core = self._core(part)
        operations += core
        if part.recompute & CORE_ATTN:
            operations += map(Recomputed, core)
        if self.output_gate:
            operations.append(Pointwise(tokens * query * part.element_bytes, (5, 8), (2, 3)))
        return [*operations, Matmul(tokens, self.hidden, query * self._value_share), *self._rejoin(part)]

    def saved_bytes(self, part: Slice) -> float:
        scores = 0 if part.recompute & CORE_ATTN else self._saved_score_bytes(part)
        outputs = part.tokens(self.length) * self._widths(part)[0] * self._value_share  # also saved in quantised form
        quantized = outputs * (part.quantized_bytes or 0)
        return self._saved_by_projections(part) + scores + quantized + self._mask_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        query, key = self._widths(part)
        gradients = 2 * (part.tokens(self.length) * query + part.tokens(self._key_length) * key) * part.element_bytes
        scores = 0 if self._is_flash(part) else 2 * self._scores(part) * part.element_bytes
        recomputed = self._saved_score_bytes(part) if part.recompute & CORE_ATTN else 0
        return self.residual_bytes(part) + self.gathered_bytes(part) + gradients + scores + recomputed

    def cache_bytes(self, part: Slice, tokens: float, windowed: bool = True) -> float:
        kept = self.memory_length or min(tokens, (windowed and (self.window or self.chunk)) or tokens)
        return 2 * part.mbs * kept * self._widths(part)[1] * part.element_bytes

    def constant_bytes(self, part: Slice) -> float:
        return self.length**2 / part.cp * part.element_bytes if self._is_masked(part) else 0

    @property
    def _key_length(self) -> int:
        return self.memory_length or self.length

    @property
    def _value_share(self) -> float:
        """The width of a value, as a fraction of the width of a key."""
        return 1

    def _projecting(self, part: Slice) -> list[Operation]:
        """The operations that compute the queries, keys and values, before RoPE."""
        query, key = self._widths(part)
        query *= 1 + self.output_gate
        tokens, keys = part.tokens(self.length), part.tokens(self._key_length)
        operations = self._enter_tensor_parallel(part)
        if self.memory_length:
            operations += self._of_memory()._enter_tensor_parallel(part)
        if "qkv" in part.profile.fused and self.memory_length is None:
            operations.append(Matmul(tokens, query + 2 * key, self.hidden))
        else:
            operations += [Matmul(tokens, query, self.hidden), *[Matmul(keys, key, self.hidden)] * 2]
        projected = (tokens * query + 2 * keys * key) * part.element_bytes
        operations.append(Pointwise(projected, passes=(0, 2 + self.qkv_bias), kernels=(0, 1 + self.qkv_bias)))
        operations += [operation for norm, rows in self._head_norms(part) for operation in norm.operations(rows)]
        if self.norms_all_heads and part.tp > 1:
            operations += [Exchange("tp", 4 * tokens, ("all_reduce",), ("all_reduce",))] * 2
        return operations

    def _saved_by_projections(self, part: Slice) -> float:
        """The saved bytes of the projections' inputs, and of the heads' queries, keys, values and outputs."""
        query, key = self._widths(part)
        plain_kernel = not part.profile.flexible_attention and not self._is_flash(part)
        kept = query if part.repeats_kv_heads or self._is_masked(part) or plain_kernel else key
        projections = 2 * (part.tokens(self.length) * query + part.tokens(self._key_length) * kept) * part.element_bytes
        if "rotary" not in part.profile.fused:  # joining the parts of a head again takes a second copy of the output
            copies = query * (self.rotates_views or 0 < self.rotary < 1)
            copies += (query + key) * (self.rotates_views and kept == key)  # the queries and keys before rotation
            projections += copies * part.tokens(self.length) * part.element_bytes
        if part.stock and self._is_flash(part):  # each layer has its own copy of a mask
            projections += part.mbs * self.constant_bytes(part)
        if self.output_gate:  # the gate and the gated output
            projections += 2 * part.tokens(self.length) * query * part.element_bytes
        inputs = self._saved_input_bytes(part) + sum(norm.saved_bytes(rows) for norm, rows in self._head_norms(part))
        if self.memory_length and part.sequence_parallel and part.profile.keeps_gathered_inputs:
            inputs += self._of_memory().gathered_bytes(part)  # otherwise all layers share the encoder's own output
        return inputs + projections

    def _of_memory(self) -> "Attention":
        return replace(self, length=self._key_length)

    def _is_flash(self, part: Slice) -> bool:
        unusual = self.position_bias or self.capped or self.sinks
        return part.flash_attention and self.has_flash_kernel and (part.profile.flexible_attention or not unusual)

    def _is_masked(self, part: Slice) -> bool:
        """Whether the kernel lacks sliding windows, so that it is given a mask and skips no work."""
        return bool(self.window or self.chunk) and not part.profile.flexible_attention

    def _widths(self, part: Slice) -> tuple[float, float]:
        """The widths of one rank's queries and keys. If TP exceeds the KV heads, ranks hold copies of them."""
        return self.heads / part.tp * self.head_dim, max(self.kv_heads / part.tp, 1) * self.head_dim

    def _head_norms(self, part: Slice) -> list[tuple[Norm, Slice]]:
        """The query and key norms, each modelled as one norm over a rank's whole width, which costs the same."""
        if self.head_norm is None:
            return []
        rows = part.but(sequence_parallel=False)
        return [(replace(self.head_norm, hidden=round(width)), rows) for width in self._widths(part)]

    def _scores(self, part: Slice) -> float:
        return self.heads / part.tp * part.tokens(self.length) * self._key_length

    def _saved_score_bytes(self, part: Slice) -> float:
        if self._is_flash(part):
            return 4 * self._scores(part) / self._key_length  # one log-sum-exp for each row
        per_score = part.element_bytes * (1 + self.capped)
        per_score += 0 if "softmax" in part.profile.fused or part.element_bytes == 4 or self.sinks else 4
        return self._scores(part) * (per_score + (part.element_bytes + 1 if self._drops(part) else 0))

    def _core(self, part: Slice) -> list[Operation]:
        heads, queries, keys = part.mbs * self.heads / part.tp, self.length / part.cp, self._key_length
        if self._is_flash(part):
            skips = (False, None, None) if self._is_masked(part) else (self.causal, self.window, self.chunk)
            narrow = self._value_share if part.profile.flexible_attention else 1  # otherwise values are padded to a key
            return [FlashAttention(queries, keys, self.head_dim * (1 + narrow) / 2, heads, *skips)]
        size = self._scores(part) * part.element_bytes
        fused = "softmax" in part.profile.fused
        dropout = 2 + 1 / part.element_bytes
        return [
            Matmul(queries, keys, self.head_dim, heads, "attention"),
            *([Pointwise(size, (2, 1))] if self.position_bias else []),
            *([Pointwise(size, (6, 7), (3, 3))] if self.capped else []),
            Pointwise(size, (2, 3)) if fused else Pointwise(size, (10, 12), (4, 4)),
            *([Pointwise(size, (dropout, dropout))] if self._drops(part) else []),
            Matmul(queries, self.head_dim * self._value_share, keys, heads, "attention"),
            Pointwise(heads * queries * self.head_dim * part.element_bytes, (2, 2)),  # back to token order
        ]
