"""The blocks that models are made of. Each knows its parameters, its operations and what it saves for backward."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from hpsearch.models.operations import Exchange, FlashAttention, Matmul, Operation, Pointwise, Recomputed, Slice


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    length: int  # tokens in a sequence
    hidden: int

    @abstractmethod
    def parameters(self, part: Slice) -> float:
        """How many one rank holds."""

    @abstractmethod
    def operations(self, part: Slice) -> list[Operation]: ...

    @abstractmethod
    def saved_bytes(self, part: Slice) -> float:
        """Kept from the forward pass for the backward pass."""

    @abstractmethod
    def scratch_bytes(self, part: Slice) -> float:
        """The most that its backward pass holds beyond that, gradients of weights aside."""

    def residual_bytes(self, part: Slice) -> float:
        return part.residual_tokens(self.length) * self.hidden * part.element_bytes

    def gathered_bytes(self, part: Slice) -> float:
        return part.tokens(self.length) * self.hidden * part.element_bytes

    def _saved_input_bytes(self, part: Slice) -> float:
        return self.gathered_bytes(part) if part.trainer.keeps_gathered_inputs else self.residual_bytes(part)

    def _enter_tensor_parallel(self, part: Slice) -> list[Operation]:
        size = self.gathered_bytes(part)
        if part.tp == 1:
            return []
        if not part.sequence_parallel:
            return [Exchange("tp", size, (), ("all_reduce",))]
        if part.trainer.keeps_gathered_inputs:
            return [Exchange("tp", size, ("all_gather",), ("reduce_scatter",))]
        return [Exchange("tp", size, ("all_gather",), ("all_gather", "reduce_scatter"))]

    def _leave_tensor_parallel(self, part: Slice) -> list[Operation]:
        size = self.gathered_bytes(part)
        if part.tp == 1:
            return []
        if not part.sequence_parallel:
            return [Exchange("tp", size, ("all_reduce",), ())]
        return [Exchange("tp", size, ("reduce_scatter",), ("all_gather",))]


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    rms: bool

    def parameters(self, part: Slice) -> float:
        return self.hidden * (1 if self.rms else 2)

    def operations(self, part: Slice) -> list[Operation]:
        if self._is_spelled_out(part):
            return [Pointwise(self._fp32_bytes(part), passes=(9, 20), kernels=(8, 14))]
        return [Pointwise(self.residual_bytes(part), passes=(2, 5), kernels=(1, 3))]

    def saved_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) + (self._fp32_bytes(part) if self._is_spelled_out(part) else 0)

    def scratch_bytes(self, part: Slice) -> float:
        return 5 * self._fp32_bytes(part) if self._is_spelled_out(part) else 2 * self.residual_bytes(part)

    def _is_spelled_out(self, part: Slice) -> bool:
        """Without a kernel of its own, RMSNorm is a chain of fp32 operations."""
        return self.rms and "rms_norm" not in part.trainer.fused

    def _fp32_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) * 4 / part.element_bytes


@dataclass(frozen=True, kw_only=True)
class _Branch(Block):
    """A block whose output is added to the residual stream."""

    bias: bool
    dropout: bool

    def _drops(self, part: Slice) -> bool:
        return self.dropout and part.trainer.dropout

    def _rejoin(self, part: Slice) -> list[Operation]:
        mask = 1 / part.element_bytes if self._drops(part) else 0
        passes = (3 + mask, 3 + self.bias + (2 + mask if mask else 0))
        add = Pointwise(self.residual_bytes(part), passes, kernels=(1, 1 + self.bias + bool(mask)))
        return [*self._leave_tensor_parallel(part), add]

    def _mask_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) / part.element_bytes if self._drops(part) else 0


@dataclass(frozen=True, kw_only=True)
class Attention(_Branch):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: bool = False
    causal: bool = True
    memory_length: int | None = None  # for cross-attention, the length of what it attends to

    def parameters(self, part: Slice) -> float:
        query, key = self._widths(part)
        return 2 * self.hidden * (query + key) + self.bias * (query + 2 * key + self.hidden)

    def operations(self, part: Slice) -> list[Operation]:
        query, key = self._widths(part)
        tokens, keys = part.tokens(self.length), part.tokens(self._key_length)
        operations = self._enter_tensor_parallel(part)
        if "qkv" in part.trainer.fused and self.memory_length is None:
            operations.append(Matmul(tokens, query + 2 * key, self.hidden))
        else:
            operations += [Matmul(tokens, query, self.hidden), *[Matmul(keys, key, self.hidden)] * 2]
        projected = (tokens * query + 2 * keys * key) * part.element_bytes
        operations.append(Pointwise(projected, passes=(0, 2 + self.bias), kernels=(0, 1 + self.bias)))
        if self.rotary:
            size = tokens * (query + key) * part.element_bytes
            fused = "rotary" in part.trainer.fused
            operations.append(Pointwise(size, (2, 2), (2, 2)) if fused else Pointwise(size, (10, 14), (10, 16)))
        if part.cp > 1:  # keys and values go round the ring, and in backward their gradients follow them
            size = 2 * keys * part.cp * key * part.element_bytes
            operations.append(Exchange("cp", size, ("all_gather",), ("all_gather", "reduce_scatter")))
        core = self._core(part)
        operations += core
        if part.selective_recompute:
            operations += map(Recomputed, core)
        return [*operations, Matmul(tokens, self.hidden, query), *self._rejoin(part)]

    def saved_bytes(self, part: Slice) -> float:
        query, key = self._widths(part)
        key = query if part.repeats_kv_heads else key
        projections = 2 * (part.tokens(self.length) * query + part.tokens(self._key_length) * key) * part.element_bytes
        scores = 0 if part.selective_recompute else self._saved_score_bytes(part)
        return self._saved_input_bytes(part) + projections + scores + self._mask_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        query, key = self._widths(part)
        gradients = 2 * part.tokens(self.length) * (query + key) * part.element_bytes
        scores = 0 if part.flash_attention else 2 * self._scores(part) * part.element_bytes
        recomputed = self._saved_score_bytes(part) if part.selective_recompute else 0
        return self.residual_bytes(part) + self.gathered_bytes(part) + gradients + scores + recomputed

    @property
    def _key_length(self) -> int:
        return self.memory_length or self.length

    def _widths(self, part: Slice) -> tuple[float, float]:
        """Of one rank's queries and of its keys. Ranks beyond the KV heads hold copies."""
        return self.heads / part.tp * self.head_dim, max(self.kv_heads / part.tp, 1) * self.head_dim

    def _scores(self, part: Slice) -> float:
        return self.heads / part.tp * part.tokens(self.length) * self._key_length

    def _saved_score_bytes(self, part: Slice) -> float:
        if part.flash_attention:
            return 4 * self._scores(part) / self._key_length  # a log-sum for each row
        per_score = part.element_bytes + (0 if "softmax" in part.trainer.fused or part.element_bytes == 4 else 4)
        return self._scores(part) * (per_score + (part.element_bytes + 1 if self._drops(part) else 0))

    def _core(self, part: Slice) -> list[Operation]:
        heads, queries, keys = part.mbs * self.heads / part.tp, self.length / part.cp, self._key_length
        if part.flash_attention:
            return [FlashAttention(queries, keys, self.head_dim, heads, self.causal)]
        size = self._scores(part) * part.element_bytes
        fused = "softmax" in part.trainer.fused
        dropout = 2 + 1 / part.element_bytes
        return [
            Matmul(queries, keys, self.head_dim, heads, "attention"),
            Pointwise(size, (2, 3)) if fused else Pointwise(size, (10, 12), (4, 4)),
            *([Pointwise(size, (dropout, dropout))] if self._drops(part) else []),
            Matmul(queries, self.head_dim, keys, heads, "attention"),
            Pointwise(heads * queries * self.head_dim * part.element_bytes, (2, 2)),  # back to token order
        ]


@dataclass(frozen=True, kw_only=True)
class Mlp(_Branch):
    width: int
    gated: bool

    def parameters(self, part: Slice) -> float:
        inputs, width = 1 + self.gated, self.width / part.tp
        return (inputs + 1) * self.hidden * width + self.bias * (inputs * width + self.hidden)

    def operations(self, part: Slice) -> list[Operation]:
        tokens, width, size = part.tokens(self.length), self.width / part.tp, self._inner_bytes(part)
        inner: list[Operation]
        if not self.gated:
            inner = [Matmul(tokens, width, self.hidden), Pointwise(size, (2, 3 + self.bias), (1, 1 + self.bias))]
        elif "swiglu" in part.trainer.fused:
            inner = [Matmul(tokens, 2 * width, self.hidden), Pointwise(size, (3, 5))]
        else:
            inner = [*[Matmul(tokens, width, self.hidden)] * 2, Pointwise(size, (5, 9), (2, 4))]
        return [*self._enter_tensor_parallel(part), *inner, Matmul(tokens, self.hidden, width), *self._rejoin(part)]

    def saved_bytes(self, part: Slice) -> float:
        inner = (3 if "swiglu" in part.trainer.fused else 4) if self.gated else 2
        return self._saved_input_bytes(part) + inner * self._inner_bytes(part) + self._mask_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return (
            self.residual_bytes(part)
            + self.gathered_bytes(part) * (part.tp > 1)
            + (1 + self.gated) * self._inner_bytes(part)
        )

    def _inner_bytes(self, part: Slice) -> float:
        return part.tokens(self.length) * self.width / part.tp * part.element_bytes


@dataclass(frozen=True, kw_only=True)
class Table(Block):
    """A block with a row for each word, split over the tensor-parallel ranks."""

    vocab: int

    def rows(self, part: Slice) -> int:
        multiple = part.trainer.vocab_multiple
        return math.ceil(self.vocab / part.tp / multiple) * multiple

    def parameters(self, part: Slice) -> float:
        return self.rows(part) * self.hidden


@dataclass(frozen=True, kw_only=True)
class Embedding(Table):
    positions: int = 0  # rows of a learned position table

    def parameters(self, part: Slice) -> float:
        return super().parameters(part) + self.positions * self.hidden / part.tp

    def operations(self, part: Slice) -> list[Operation]:
        lookup = Pointwise(self.gathered_bytes(part), passes=(5, 4) if self.positions else (2, 2), kernels=(4, 8))
        dense_gradient = Pointwise(self.parameters(part) * part.element_bytes, passes=(0, 1), kernels=(0, 1))
        return [lookup, dense_gradient, *self._leave_tensor_parallel(part)]

    def saved_bytes(self, part: Slice) -> float:
        return 0

    def scratch_bytes(self, part: Slice) -> float:
        return self.gathered_bytes(part)


@dataclass(frozen=True, kw_only=True)
class Head(Table):
    """The projection to the vocabulary, with the loss."""

    def logits(self, part: Slice) -> float:
        return part.tokens(self.length) * self.rows(part)

    def operations(self, part: Slice) -> list[Operation]:
        half = part.trainer.loss_traffic_bytes / 2
        operations = [
            *self._enter_tensor_parallel(part),
            Matmul(part.tokens(self.length), self.rows(part), self.hidden, role="head"),
            Pointwise(self.logits(part), passes=(half, half), kernels=(8, 6)),
        ]
        if part.tp > 1:  # each row's maximum, sum and target
            operations.append(Exchange("tp", 4 * part.tokens(self.length), ("all_reduce",) * 3, ()))
        return operations

    def saved_bytes(self, part: Slice) -> float:
        return self._saved_input_bytes(part) + self.logits(part) * part.trainer.loss_saved_bytes

    def scratch_bytes(self, part: Slice) -> float:
        trainer = part.trainer
        peak = trainer.sharded_loss_peak_bytes if part.tp > 1 else trainer.loss_peak_bytes
        return self.logits(part) * max(peak - trainer.loss_saved_bytes, 0)
