"""The blocks that models are made of. Each knows its parameters, its operations and what it saves for backward."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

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

    def expert_parameters(self, part: Slice) -> float:
        """Those of its parameters that expert parallelism shares out, and so fewer ranks have in common."""
        return 0

    def constant_bytes(self, part: Slice) -> float:
        """Held once, however many layers and micro-batches there are."""
        return 0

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
    saves_wide: bool = False  # spelled out, it saves as much as two fp32 copies: it scales in fp32, or keeps its input
    shares_input: bool = False  # with another norm, which saves it already

    def parameters(self, part: Slice) -> float:
        return self.hidden * (1 if self.rms else 2)

    def operations(self, part: Slice) -> list[Operation]:
        if self._is_spelled_out(part):
            return [Pointwise(self._fp32_bytes(part), passes=(9, 20), kernels=(8, 14))]
        return [Pointwise(self.residual_bytes(part), passes=(2, 5), kernels=(1, 3))]

    def saved_bytes(self, part: Slice) -> float:
        if not self._is_spelled_out(part):
            return 0 if self.shares_input else self.residual_bytes(part)
        return self._fp32_bytes(part) + (self._fp32_bytes(part) if self.saves_wide else self.residual_bytes(part))

    def scratch_bytes(self, part: Slice) -> float:
        return 5 * self._fp32_bytes(part) if self._is_spelled_out(part) else 2 * self.residual_bytes(part)

    def _is_spelled_out(self, part: Slice) -> bool:
        """Without a kernel of its own, RMSNorm is a chain of fp32 operations."""
        return self.rms and "rms_norm" not in part.trainer.fused

    def _fp32_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) * 4 / part.element_bytes


@dataclass(frozen=True, kw_only=True)
class Weights(Block):
    """Parameters that every rank holds whole, and that cost nothing to use."""

    count: float

    def parameters(self, part: Slice) -> float:
        return self.count

    def operations(self, part: Slice) -> list[Operation]:
        return []

    def saved_bytes(self, part: Slice) -> float:
        return 0

    def scratch_bytes(self, part: Slice) -> float:
        return 0


@dataclass(frozen=True, kw_only=True)
class Dense(Block):
    """A projection that TP does not split."""

    outputs: int
    activated: bool = False  # by a bias and a nonlinearity

    def parameters(self, part: Slice) -> float:
        return (self.hidden + self.activated) * self.outputs

    def operations(self, part: Slice) -> list[Operation]:
        product = Matmul(part.residual_tokens(self.length), self.outputs, self.hidden, role="head")
        return [product, *[Pointwise(self._output_bytes(part), (2, 4), (1, 2))] * self.activated]

    def saved_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) + self.activated * self._output_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) + self._output_bytes(part)

    def _output_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) * self.outputs / self.hidden


@dataclass(frozen=True, kw_only=True)
class _Branch(Block):
    """A block whose output is added to the residual stream."""

    bias: bool
    dropout: bool

    def _drops(self, part: Slice) -> bool:
        return self.dropout and part.trainer.dropout

    def _rejoin(self, part: Slice) -> list[Operation]:
        return [*self._leave_tensor_parallel(part), self._residual_sum(part)]

    def _residual_sum(self, part: Slice) -> Pointwise:
        mask = 1 / part.element_bytes if self._drops(part) else 0
        passes = (3 + mask, 3 + self.bias + (2 + mask if mask else 0))
        return Pointwise(self.residual_bytes(part), passes, kernels=(1, 1 + self.bias + bool(mask)))

    def _mask_bytes(self, part: Slice) -> float:
        return self.residual_bytes(part) / part.element_bytes if self._drops(part) else 0


@dataclass(frozen=True, kw_only=True)
class Attention(_Branch):
    """`bias` is that of its output."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    rotary: float = 0  # the share of each head that positions rotate
    causal: bool = True
    window: int | None = None
    memory_length: int | None = None  # for cross-attention, the length of what it attends to
    head_norm: Norm | None = None  # applied to each head of the queries and of the keys
    position_bias: bool = False  # a learned one, on the scores
    capped: bool = False
    has_flash_kernel: bool = True
    rotates_views: bool = False  # of one fused projection, which its values then keep whole

    def parameters(self, part: Slice) -> float:
        query, key = self._widths(part)
        biases = self.qkv_bias * (query + 2 * key) + self.bias * self.hidden
        return 2 * self.hidden * (query + key) + biases + (2 * self.head_norm.parameters(part) if self.head_norm else 0)

    def operations(self, part: Slice) -> list[Operation]:
        query, key = self._widths(part)
        tokens, keys = part.tokens(self.length), part.tokens(self._key_length)
        operations = self._enter_tensor_parallel(part)
        if self.memory_length:
            operations += self._of_memory()._enter_tensor_parallel(part)
        if "qkv" in part.trainer.fused and self.memory_length is None:
            operations.append(Matmul(tokens, query + 2 * key, self.hidden))
        else:
            operations += [Matmul(tokens, query, self.hidden), *[Matmul(keys, key, self.hidden)] * 2]
        projected = (tokens * query + 2 * keys * key) * part.element_bytes
        operations.append(Pointwise(projected, passes=(0, 2 + self.qkv_bias), kernels=(0, 1 + self.qkv_bias)))
        operations += [operation for norm, rows in self._head_norms(part) for operation in norm.operations(rows)]
        if self.rotary:
            size = tokens * (query + key) * part.element_bytes * self.rotary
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
        plain_kernel = not part.trainer.flexible_attention and not self._is_flash(part)
        key = query if part.repeats_kv_heads or self._is_masked(part) or plain_kernel else key
        projections = 2 * (part.tokens(self.length) * query + part.tokens(self._key_length) * key) * part.element_bytes
        if self.rotates_views and "rotary" not in part.trainer.fused:  # unrotated queries and keys, and a second output
            projections += 3 * part.tokens(self.length) * query * part.element_bytes
        scores = 0 if part.selective_recompute else self._saved_score_bytes(part)
        inputs = self._saved_input_bytes(part) + sum(norm.saved_bytes(rows) for norm, rows in self._head_norms(part))
        if self.memory_length and part.sequence_parallel and part.trainer.keeps_gathered_inputs:
            inputs += self._of_memory().gathered_bytes(part)  # otherwise all layers share the encoder's own output
        return inputs + projections + scores + self._mask_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        query, key = self._widths(part)
        gradients = 2 * (part.tokens(self.length) * query + part.tokens(self._key_length) * key) * part.element_bytes
        scores = 0 if self._is_flash(part) else 2 * self._scores(part) * part.element_bytes
        recomputed = self._saved_score_bytes(part) if part.selective_recompute else 0
        return self.residual_bytes(part) + self.gathered_bytes(part) + gradients + scores + recomputed

    def constant_bytes(self, part: Slice) -> float:
        return self.length**2 / part.cp * part.element_bytes if self._is_masked(part) else 0

    @property
    def _key_length(self) -> int:
        return self.memory_length or self.length

    def _of_memory(self) -> "Attention":
        return replace(self, length=self._key_length)

    def _is_flash(self, part: Slice) -> bool:
        unusual = self.position_bias or self.capped
        return part.flash_attention and self.has_flash_kernel and (part.trainer.flexible_attention or not unusual)

    def _is_masked(self, part: Slice) -> bool:
        """A kernel that knows no windows is given a mask, and then skips nothing."""
        return self.window is not None and not part.trainer.flexible_attention

    def _widths(self, part: Slice) -> tuple[float, float]:
        """Of one rank's queries and of its keys. Ranks beyond the KV heads hold copies."""
        return self.heads / part.tp * self.head_dim, max(self.kv_heads / part.tp, 1) * self.head_dim

    def _head_norms(self, part: Slice) -> list[tuple[Norm, Slice]]:
        """Each as one norm over a rank's whole width, which costs the same."""
        if self.head_norm is None:
            return []
        rows = replace(part, sequence_parallel=False)
        return [(replace(self.head_norm, hidden=round(width)), rows) for width in self._widths(part)]

    def _scores(self, part: Slice) -> float:
        return self.heads / part.tp * part.tokens(self.length) * self._key_length

    def _saved_score_bytes(self, part: Slice) -> float:
        if self._is_flash(part):
            return 4 * self._scores(part) / self._key_length  # a log-sum for each row
        per_score = part.element_bytes * (1 + self.capped)
        per_score += 0 if "softmax" in part.trainer.fused or part.element_bytes == 4 else 4
        return self._scores(part) * (per_score + (part.element_bytes + 1 if self._drops(part) else 0))

    def _core(self, part: Slice) -> list[Operation]:
        heads, queries, keys = part.mbs * self.heads / part.tp, self.length / part.cp, self._key_length
        if self._is_flash(part):
            causal, window = (False, None) if self._is_masked(part) else (self.causal, self.window)
            return [FlashAttention(queries, keys, self.head_dim, heads, causal, window)]
        size = self._scores(part) * part.element_bytes
        fused = "softmax" in part.trainer.fused
        dropout = 2 + 1 / part.element_bytes
        return [
            Matmul(queries, keys, self.head_dim, heads, "attention"),
            *([Pointwise(size, (2, 1))] if self.position_bias else []),
            *([Pointwise(size, (6, 7), (3, 3))] if self.capped else []),
            Pointwise(size, (2, 3)) if fused else Pointwise(size, (10, 12), (4, 4)),
            *([Pointwise(size, (dropout, dropout))] if self._drops(part) else []),
            Matmul(queries, self.head_dim, keys, heads, "attention"),
            Pointwise(heads * queries * self.head_dim * part.element_bytes, (2, 2)),  # back to token order
        ]


@dataclass(frozen=True, kw_only=True)
class Mlp(_Branch):
    width: int
    gated: bool
    relu: bool = False  # whose gradient needs only its output

    def parameters(self, part: Slice) -> float:
        inputs, width = 1 + self.gated, self.width / part.tp
        return (inputs + 1) * self.hidden * width + self.bias * (inputs * width + self.hidden)

    def operations(self, part: Slice) -> list[Operation]:
        return [*self._enter_tensor_parallel(part), *self._body(part, part.tokens(self.length)), *self._rejoin(part)]

    def saved_bytes(self, part: Slice) -> float:
        return self._saved_input_bytes(part) + self._saved_inner_bytes(part) + self._mask_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return (
            self.residual_bytes(part)
            + self.gathered_bytes(part) * (part.tp > 1)
            + (1 + (self.gated or self.relu)) * self._inner_bytes(part)
        )

    def _body(self, part: Slice, tokens: float, batch: int = 1) -> list[Operation]:
        """Of `batch` such MLPs side by side, each with so many tokens."""
        width = self.width / part.tp
        size, widening = batch * tokens * width * part.element_bytes, Matmul(tokens, width, self.hidden, batch)
        inner: list[Operation]
        if not self.gated:
            inner = [widening, Pointwise(size, (2, 3 + self.bias), (1, 1 + self.bias))]
        elif "swiglu" in part.trainer.fused:
            inner = [replace(widening, n=2 * width), Pointwise(size, (3, 5))]
        else:
            inner = [widening, widening, Pointwise(size, (5, 9), (2, 4))]
        return [*inner, Matmul(tokens, self.hidden, width, batch)]

    def _saved_inner_bytes(self, part: Slice) -> float:
        count = (3 if "swiglu" in part.trainer.fused else 4 - self.relu) if self.gated else 2 - self.relu
        return count * self._inner_bytes(part)

    def _inner_bytes(self, part: Slice) -> float:
        return part.tokens(self.length) * self.width / part.tp * part.element_bytes


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """A router, and MLPs of which each token visits a few. The router is taken to spread tokens evenly."""

    count: int
    per_token: int

    def parameters(self, part: Slice) -> float:
        return self.expert_parameters(part) + self.count * self.hidden

    def expert_parameters(self, part: Slice) -> float:
        return self._held(part) * super().parameters(part)

    def operations(self, part: Slice) -> list[Operation]:
        held, routed = self._held(part), self._routed_bytes(part)
        each = part.tokens(self.length) * self.per_token / held
        experts = self._body(part, each, held) if "experts" in part.trainer.fused else self._body(part, each) * held
        tokens = routed / self.per_token / self.hidden / part.element_bytes
        routing: list[Operation] = [
            Matmul(tokens, self.count, self.hidden, role="head"),
            Pointwise(4 * tokens * self.count, passes=(6, 6), kernels=(10, 6)),  # choosing, and counting for each
            Pointwise(routed, passes=(2, 3), kernels=(1, 2)),  # into the order of the experts
        ]
        crossing: list[Operation] = []
        if part.ep > 1:  # what arrives is in the order of its senders, and has to be sorted again
            crossing = [Exchange("ep", routed, ("all_to_all",), ("all_to_all",)), Pointwise(routed, (2, 2))]
        weighing = Pointwise(routed, passes=(4, 7), kernels=(3, 4))
        # Tokens that are gathered after routing are gathered once for each expert that they visit.
        gathered = replace(self, length=self.length * self.per_token) if self._gathers_late(part) else self
        inside = [*gathered._enter_tensor_parallel(part), *experts, *gathered._leave_tensor_parallel(part)]
        return [*routing, *crossing, *inside, *crossing, weighing, self._residual_sum(part)]

    def saved_bytes(self, part: Slice) -> float:
        """Beside what an MLP saves: the experts' inputs, and their outputs for the gradient of the router."""
        inputs = self.per_token * self.gathered_bytes(part)
        inner = self.per_token * self._saved_inner_bytes(part)
        return self._saved_input_bytes(part) + inputs + inner + self._routed_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        at_once = 1 if "experts" in part.trainer.fused else 1 / self._held(part)
        inner = (1 + self.gated) * self.per_token * self._inner_bytes(part) * at_once
        return self.residual_bytes(part) + max(inner, 2 * self.per_token * self.gathered_bytes(part))

    def _held(self, part: Slice) -> int:
        return self.count // part.ep

    def _gathers_late(self, part: Slice) -> bool:
        return part.sequence_parallel and part.trainer.routes_own_tokens

    def _routed_bytes(self, part: Slice) -> float:
        return self.per_token * (self.residual_bytes(part) if self._gathers_late(part) else self.gathered_bytes(part))


@dataclass(frozen=True, kw_only=True)
class Table(Block):
    """A block with a row for each word, split over the tensor-parallel ranks."""

    vocab: int
    width: int | None = None  # of a row, where that is not the hidden size

    def rows(self, part: Slice) -> int:
        multiple = part.trainer.vocab_multiple
        return math.ceil(self.vocab / part.tp / multiple) * multiple

    def parameters(self, part: Slice) -> float:
        return self.rows(part) * (self.width or self.hidden)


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

    bias: bool = False
    capped: bool = False

    def parameters(self, part: Slice) -> float:
        return self.shared_parameters(part) + self.bias * self.rows(part)

    def shared_parameters(self, part: Slice) -> float:
        """What a tied embedding has in common with it."""
        return super().parameters(part)

    def logits(self, part: Slice) -> float:
        return part.tokens(self.length) * self.rows(part)

    def operations(self, part: Slice) -> list[Operation]:
        half = part.trainer.loss_traffic_bytes / 2
        operations = [
            *self._enter_tensor_parallel(part),
            Matmul(part.tokens(self.length), self.rows(part), self.hidden, role="head"),
            Pointwise(self.logits(part), passes=(half, half), kernels=(8, 6)),
        ]
        if self.capped:
            operations.append(Pointwise(self.logits(part) * part.element_bytes, (6, 7), (3, 3)))
        if part.tp > 1:  # each row's maximum, sum and target
            operations.append(Exchange("tp", 4 * part.tokens(self.length), ("all_reduce",) * 3, ()))
        return operations

    def saved_bytes(self, part: Slice) -> float:
        per_logit = part.trainer.loss_saved_bytes + self.capped * part.element_bytes
        return self._saved_input_bytes(part) + self.logits(part) * per_logit

    def scratch_bytes(self, part: Slice) -> float:
        trainer = part.trainer
        peak = trainer.sharded_loss_peak_bytes if part.tp > 1 else trainer.loss_peak_bytes
        return self.logits(part) * max(peak - trainer.loss_saved_bytes, 0)
