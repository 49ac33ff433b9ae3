"""The operations in which blocks describe their work. Each one covers both its forward and its backward pass."""

from dataclasses import dataclass
from typing import Any, Literal

from hpsearch.core.profile import Profile

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


@dataclass(frozen=True, kw_only=True)
class Slice:
    """One rank's share of one micro-batch."""

    profile: Profile
    mbs: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    element_bytes: int = 2
    flash_attention: bool = True
    repeats_kv_heads: bool = False  # the attention kernel needs a key and a value for every query head
    etp: int = 0  # this and the next two are the knobs of the same names in core/knobs.py
    dispatcher: int = 0
    recompute: int = 0
    quantized_bytes: float | None = None  # per input element that a linear layer saves, if it saves them quantised
    busiest: float = 1  # this rank's routed tokens in one layer, relative to a balanced share
    fullest: float = 1  # the same ratio over all of its layers
    drops_tokens: bool = False  # a capacity factor gives the experts fixed shapes
    stock: bool = False  # transformers' own code runs wherever the trainer has no kernel, also for masks and experts

    def but(self, **changes: Any) -> "Slice":
        """A copy with some fields changed. dataclasses.replace is ten times slower, which is too slow for planning."""
        other = object.__new__(Slice)
        other.__dict__.update(self.__dict__, **changes)
        return other

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def input_share(self) -> float:
        """The size of the input that a linear layer saves, as a fraction of the unquantised input."""
        return (self.quantized_bytes or self.element_bytes) / self.element_bytes

    def tokens(self, length: int) -> float:
        """The tokens that this rank has inside a tensor-parallel block."""
        return self.mbs * length / self.cp

    def residual_tokens(self, length: int) -> float:
        """The tokens that this rank has between blocks, where sequence parallelism splits them further."""
        return self.tokens(length) / (self.tp if self.sequence_parallel else 1)


@dataclass(frozen=True)
class Matmul:
    """`batch` products of an m x k matrix with a k x n one."""

    m: float
    n: float
    k: float
    batch: float = 1
    role: Literal["layer", "experts", "head", "attention"] = "layer"  # fp8 applies to the first two only
    weight_bytes: float | None = None  # per element of the second matrix, if it is stored quantised

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k


@dataclass(frozen=True)
class FlashAttention:
    queries: float
    keys: float
    head_dim: float  # the mean of a key's width and a value's
    heads: float  # over the whole micro-batch
    causal: bool
    window: int | None = None
    chunk: int | None = None  # a query sees only the keys in its own chunk of this many tokens

    @property
    def flops(self) -> float:
        """The FLOPs without any masking."""
        return 4 * self.heads * self.queries * self.keys * self.head_dim

    @property
    def keys_per_query(self) -> float:
        """The mean number of keys per query that the kernel does not skip."""
        if self.window:
            return self.window * (1 - self.window / self.keys / 2)
        seen = self.keys
        if self.chunk:
            whole, rest = divmod(self.keys, self.chunk)
            seen = (whole * self.chunk**2 + rest**2) / self.keys
        return seen / 2 if self.causal else seen


@dataclass(frozen=True)
class Pointwise:
    """Memory-bound work, which reads or writes `size` bytes `passes` times, in `kernels` kernel launches."""

    size: float
    passes: tuple[float, float]  # forward, backward
    kernels: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Exchange:
    axis: Literal["tp", "cp", "etp"]
    size: float  # the bytes of the whole tensor, or for an all-to-all the bytes that one rank sends
    forward: tuple[Collective, ...]
    backward: tuple[Collective, ...]


@dataclass(frozen=True)
class Dispatch:
    """Sends tokens to the EP ranks of their experts, or back from them. Their gradients go the other way."""

    size: float  # bytes of the tokens that one rank routes
    copies: int  # the number of experts that each token visits
    reach: float = 1  # the fraction of all experts that a token may choose from


@dataclass(frozen=True)
class Scope:
    """Marks how the operations that follow it are launched."""

    captured_from: int  # the lowest value of the cuda_graphs knob that captures them
    waits: bool = False  # the CPU must first wait for the GPU to report how many tokens each expert gets


@dataclass(frozen=True)
class Recomputed:
    """An operation whose forward pass runs again during the backward pass."""

    operation: "Operation"


Operation = Matmul | FlashAttention | Pointwise | Exchange | Dispatch | Scope | Recomputed
