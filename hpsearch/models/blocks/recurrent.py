"""Blocks that carry a state of fixed size from token to token: Mamba-2 and Gated DeltaNet.

Training scans a sequence in chunks. A trainer with the fused "scan" kernel saves only that kernel's inputs and output.
Without it, the scan is transformers' chain of fp32 operations, which saves many times as much.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

from hpsearch.core.operations import Exchange, Matmul, Operation, Pointwise, Slice
from hpsearch.core.profile import Profile
from hpsearch.models.blocks.base import Branch


@dataclass(frozen=True, kw_only=True)
class Recurrent(Branch):
    """A projection, a short convolution, the scan, a gated norm and a projection. `bias` is for both projections.

    TP splits the heads. CP also splits them during the scan, which needs the whole sequence.
    """

    heads: int
    head_dim: int  # the width of a head's values
    groups: int  # groups of heads that share their queries and keys
    state_dim: int  # the width of a query or key
    conv_kernel: int
    conv_bias: bool = False
    scan_chunk: int

    def sizes(self) -> dict[str, int]:
        return {"state_heads": self.heads}

    def tp_refusal(self, tp: int, profile: Profile) -> str | None:
        return f"TP {tp} does not divide the {self.groups} groups of its recurrent heads" if self.groups % tp else None

    def cp_refusal(self, cp: int, tp: int, flash_attention: bool) -> str | None:
        if reason := self._sequence_refusal(cp):
            return reason
        if self._divided_by_cp % (tp * cp):
            return f"TP x CP = {tp * cp} does not divide the {self._divided_by_cp} heads of its recurrent layers"
        return None

    @property
    def projected_width(self) -> int:
        """The width of the first projection: the convolution's input, the gate, and a few values for each head."""
        return self._convolved_width + self.inner_width + self._values_per_head * self.heads

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_dim

    def parameters(self, part: Slice) -> float:
        projections = (self.hidden + self.bias) * self.projected_width + self.inner_width * self.hidden
        convolution = self._convolved_width * (self.conv_kernel + self.conv_bias)
        return (projections + convolution) / part.tp + self.bias * self.hidden + self._small_parameters(part)

    def operations(self, part: Slice) -> list[Operation]:
        tokens, element, fused = part.tokens(self.length), part.element_bytes, self._is_fused(part)
        projected, convolved, inner = (
            width / part.tp for width in (self.projected_width, self._convolved_width, self.inner_width)
        )
        there, back = (tokens * width * element for width in (projected, inner))  # CP trades tokens for heads
        trading = [Exchange("cp", size, ("all_to_all",), ("all_to_all",)) for size in (there, back)]
        convolution: list[Operation] = [Pointwise(tokens * convolved * element, (2, 4), (1, 2))]
        scanning = part.profile.scan_passes / 4
        if not fused:  # torch pads both ends of the sequence
            padded = tokens + part.mbs * (self.conv_kernel - 1)
            convolution.append(Matmul(padded, convolved, self.conv_kernel, role="head"))
        return [
            *self._enter_tensor_parallel(part),
            Matmul(tokens, projected, self.hidden),
            *(trading if part.cp > 1 else []),
            *convolution,
            *self._scan(part),
            Pointwise(tokens * inner * element, (3 + scanning, 6 + 3 * scanning), (6, 14))
            if fused
            else Pointwise(self._saved_when_spelled_out(part), (3, 6), (40 + 4 * self._chunks, 80 + 8 * self._chunks)),
            Matmul(tokens, self.hidden, inner),
            *self._rejoin(part),
        ]

    def saved_bytes(self, part: Slice) -> float:
        inside = self._saved_when_fused(part) if self._is_fused(part) else self._saved_when_spelled_out(part)
        return self._saved_input_bytes(part) + inside

    def scratch_bytes(self, part: Slice) -> float:
        """The state at each chunk and its gradient, plus the gradient of the first projection."""
        states = 2 * 4 * self._head_chunks(part) * self.head_dim * self.state_dim
        gradient = 2 * part.tokens(self.length) * self.projected_width / part.tp * part.element_bytes
        return self.residual_bytes(part) + self.gathered_bytes(part) + states + gradient

    def cache_bytes(self, part: Slice, tokens: float, windowed: bool = True) -> float:
        """The state is in fp32. The convolution keeps its last inputs."""
        state = 4 * self.inner_width * self.state_dim
        return part.mbs * (state + self._convolved_width * self.conv_kernel * part.element_bytes) / part.tp

    @property
    @abstractmethod
    def _values_per_head(self) -> int: ...

    @property
    @abstractmethod
    def _divided_by_cp(self) -> int: ...

    @abstractmethod
    def _small_parameters(self, part: Slice) -> float:
        """The number of parameters in the decays and in the norm's weight."""

    @abstractmethod
    def _scan(self, part: Slice) -> list[Operation]: ...

    @abstractmethod
    def _saved_when_fused(self, part: Slice) -> float: ...

    @abstractmethod
    def _saved_when_spelled_out(self, part: Slice) -> float: ...

    @property
    def _convolved_width(self) -> int:
        return self.inner_width + 2 * self.groups * self.state_dim

    @property
    def _chunks(self) -> int:
        return math.ceil(self.length / self.scan_chunk)

    def _is_fused(self, part: Slice) -> bool:
        return "scan" in part.profile.fused

    def _heads(self, part: Slice) -> float:
        """The number of heads on one rank, summed over the micro-batch."""
        return part.mbs * self.heads / part.tp / part.cp

    def _head_chunks(self, part: Slice) -> float:
        return self._heads(part) * self._chunks

    def _per_token(self, part: Slice, convolved: float, inner: float) -> float:
        """Totals `convolved` bytes for each convolved value, and `inner` bytes for each output value of the heads."""
        return part.tokens(self.length) * (convolved * self._convolved_width + inner * self.inner_width) / part.tp


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    @property
    def _values_per_head(self) -> int:
        return 1  # its time step

    @property
    def _divided_by_cp(self) -> int:
        return self.heads

    def _small_parameters(self, part: Slice) -> float:
        return (3 * self.heads + self.inner_width) / part.tp

    def _scan(self, part: Slice) -> list[Operation]:
        size, state, width, each = self.scan_chunk, self.state_dim, self.head_dim, self._head_chunks(part)
        fused = self._is_fused(part)
        passing: Operation = Pointwise(4 * each * width * state, (2, 4))
        if not fused:  # transformers propagates every chunk's state to every later chunk
            passing = Matmul(self._chunks + 1, width * state, self._chunks + 1, self._heads(part), "attention")
        return [
            Matmul(size, size, state, each * self.groups / self.heads if fused else each, "attention"),
            Matmul(size, width, size, each, "attention"),
            Matmul(width, state, size, each, "attention"),
            passing,
            Matmul(size, width, state, each, "attention"),
        ]

    def _saved_when_fused(self, part: Slice) -> float:
        return self._per_token(part, part.element_bytes, 3 * part.element_bytes)

    def _saved_when_spelled_out(self, part: Slice) -> float:
        size, state, width = self.scan_chunk, self.state_dim, self.head_dim
        in_scan = 3 * size**2 + 5 * size * (state + width) + 2 * width * state
        around = self._per_token(part, 2 * part.element_bytes, 2 * part.element_bytes + 5 * 4)
        return around + 4 * self._head_chunks(part) * in_scan


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrent):
    """Linear attention. Its `heads` are the value heads, and its `groups` the key heads."""

    scan_chunk: int = 64

    @property
    def _values_per_head(self) -> int:
        return 2  # its decay, and how strongly it writes

    @property
    def _divided_by_cp(self) -> int:
        return self.groups

    def _small_parameters(self, part: Slice) -> float:
        return 2 * self.heads / part.tp + self.head_dim

    def _scan(self, part: Slice) -> list[Operation]:
        size, state, width, each = self.scan_chunk, self.state_dim, self.head_dim, self._head_chunks(part)
        solving = Pointwise(4 * each * size * (size + state + width), (2, 4), (2, 3))  # one triangular solve per chunk
        return [
            *[Matmul(size, size, state, each, "attention")] * 2,
            solving,
            *[Matmul(size, width, state, each, "attention")] * 2,
            Matmul(size, width, size, each, "attention"),
            Matmul(state, width, size, each, "attention"),
        ]

    def _saved_when_fused(self, part: Slice) -> float:
        """Queries and keys are repeated for each value head and normalised, and each chunk's solution is kept."""
        for_heads = self._head_chunks(part) * self.scan_chunk * (2 * self.state_dim + self.scan_chunk)
        return self._per_token(part, part.element_bytes, 4 * part.element_bytes) + for_heads * part.element_bytes

    def _saved_when_spelled_out(self, part: Slice) -> float:
        size, state, width = self.scan_chunk, self.state_dim, self.head_dim
        in_scan = 5 * size**2 + 8 * size * state + 3 * size * width + width * state
        around = self._per_token(part, 2 * part.element_bytes, 3 * part.element_bytes + 3 * 4)
        return around + 4 * self._head_chunks(part) * in_scan
