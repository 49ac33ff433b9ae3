"""The interface of a block: one part of a model, such as attention or an MLP. See models/blocks/ for most of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from hpsearch.core.operations import Exchange, Operation, Pointwise, Recomputed, Slice
from hpsearch.core.options import LAYERNORM
from hpsearch.core.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    length: int  # tokens in a sequence
    hidden: int

    @abstractmethod
    def parameters(self, part: Slice) -> float:
        """The number of parameters that one rank holds."""

    @abstractmethod
    def operations(self, part: Slice) -> list[Operation]: ...

    @abstractmethod
    def saved_bytes(self, part: Slice) -> float:
        """The activations that the forward pass saves for the backward pass."""

    @abstractmethod
    def scratch_bytes(self, part: Slice) -> float:
        """The peak temporary memory of the backward pass, without saved activations and weight gradients."""

    def sizes(self) -> dict[str, int]:
        """The sizes that describe the whole model, such as the number of heads, under their names in `Model`."""
        return {}

    def tp_refusal(self, tp: int, profile: Profile) -> str | None:
        """Why `tp` ranks cannot split this block, or None if they can. The other refusals work the same way."""
        return None

    def split_refusal(self, tp: int, etp: int, profile: Profile) -> str | None:
        """Like `tp_refusal`, when each expert is split over `etp` ranks."""
        return self.tp_refusal(tp, profile)

    def cp_refusal(self, cp: int, tp: int, flash_attention: bool) -> str | None:
        return None

    def ep_refusal(self, ep: int) -> str | None:
        return None

    def expert_parameters(self, part: Slice) -> float:
        """The parameters that expert parallelism distributes, and that therefore have fewer replicas."""
        return 0

    @property
    def recomputable(self) -> int:
        """A bit mask of the modules in core/options.py whose recomputation frees some of this block's activations."""
        return 0

    def constant_bytes(self, part: Slice) -> float:
        """Memory that is allocated once, however many layers and micro-batches there are."""
        return 0

    def cache_bytes(self, part: Slice, tokens: float, windowed: bool = True) -> float:
        """The size of the generation cache when each sequence has `tokens` tokens.

        `windowed` says whether the server drops the tokens outside a sliding window.
        """
        return 0

    def at_length(self, length: int) -> Self:
        return replace(self, length=length)

    def residual_bytes(self, part: Slice) -> float:
        return part.residual_tokens(self.length) * self.hidden * part.element_bytes

    def gathered_bytes(self, part: Slice) -> float:
        return part.tokens(self.length) * self.hidden * part.element_bytes

    def _saved_input_bytes(self, part: Slice) -> float:
        size = self.gathered_bytes(part) if part.profile.keeps_gathered_inputs else self.residual_bytes(part)
        return size * part.input_share

    def _normed_again(self, part: Slice) -> list[Operation]:
        """The work of recomputing the norm before this block, which restores the block's input."""
        return [Recomputed(Pointwise(self.residual_bytes(part), (2, 0)))] * bool(part.recompute & LAYERNORM)

    def _enter_tensor_parallel(self, part: Slice) -> list[Operation]:
        size = self.gathered_bytes(part)
        if part.tp == 1:
            return []
        if not part.sequence_parallel:
            return [Exchange("tp", size, (), ("all_reduce",))]
        if part.profile.keeps_gathered_inputs:
            return [Exchange("tp", size, ("all_gather",), ("reduce_scatter",))]
        return [Exchange("tp", size, ("all_gather",), ("all_gather", "reduce_scatter"))]

    def _leave_tensor_parallel(self, part: Slice) -> list[Operation]:
        size = self.gathered_bytes(part)
        if part.tp == 1:
            return []
        if not part.sequence_parallel:
            return [Exchange("tp", size, ("all_reduce",), ())]
        return [Exchange("tp", size, ("reduce_scatter",), ("all_gather",))]
