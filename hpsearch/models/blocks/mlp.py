"""The MLP."""

from dataclasses import dataclass, replace

from hpsearch.core.operations import Matmul, Operation, Pointwise, Recomputed, Slice
from hpsearch.core.options import MLP
from hpsearch.core.profile import Profile
from hpsearch.models.blocks.base import Branch


@dataclass(frozen=True, kw_only=True)
class Mlp(Branch):
    width: int
    gated: bool
    activation: str | None = None  # under its name in transformers; None means the family's default
    clamp: float | None = None  # clamps both inputs of the gate; 1 is then added to the linear input, as in gpt-oss

    @property
    def relu(self) -> bool:
        """Whether the activation is ReLU, whose gradient needs only its output."""
        return self.activation == "relu"

    def sizes(self) -> dict[str, int]:
        return {"ffn_hidden_size": self.width}

    def tp_refusal(self, tp: int, profile: Profile) -> str | None:
        return f"TP {tp} does not divide the FFN size {self.width}" if self.width % tp else None

    def parameters(self, part: Slice) -> float:
        inputs, width = 1 + self.gated, self.width / part.tp
        return (inputs + 1) * self.hidden * width + self.bias * (inputs * width + self.hidden)

    @property
    def recomputable(self) -> int:
        return MLP

    def operations(self, part: Slice) -> list[Operation]:
        body = self._body(part, part.tokens(self.length))
        inside = [*self._enter_tensor_parallel(part), *body, *self._leave_tensor_parallel(part)]
        return [*inside, *map(Recomputed, inside * bool(part.recompute & MLP)), self._residual_sum(part)]

    def saved_bytes(self, part: Slice) -> float:
        inside = 0 if part.recompute & MLP else self._saved_inner_bytes(part)
        return self._saved_input_bytes(part) + inside + self._mask_bytes(part)

    def scratch_bytes(self, part: Slice) -> float:
        return (
            self.residual_bytes(part)
            + self.gathered_bytes(part) * (part.tp > 1)
            + (1 + (self.gated or self.relu)) * self._inner_bytes(part)
            + self._saved_inner_bytes(part) * bool(part.recompute & MLP)
        )

    def _body(self, part: Slice, tokens: float, grouped: int = 0) -> list[Operation]:
        """The operations for `tokens` tokens. If `grouped` is set, that many MLPs run as grouped matmuls."""
        width, batch = self.width / part.tp, grouped or 1
        widening = Matmul(tokens, width, self.hidden, batch, "experts" if grouped else "layer")
        size = batch * tokens * width * part.element_bytes
        inner: list[Operation]
        if not self.gated:
            inner = [widening, Pointwise(size, (2, 3 + self.bias), (1, 1 + self.bias))]
        elif "swiglu" in part.profile.fused:
            inner = [replace(widening, n=2 * width), Pointwise(size, (3, 5))]
            if self.bias and grouped:  # grouped matmuls add no bias, so each bias needs its own pass
                inner.append(Pointwise(size * (2 + self.hidden / width), (2, 1), (2 * batch, 2 * batch)))
        else:
            inner = [widening, widening, Pointwise(size, (5, 9), (2, 4))]
        return [*inner, replace(widening, n=self.hidden, k=width)]

    def _saved_inner_bytes(self, part: Slice, with_activation: bool = True) -> float:
        """The saved activations inside the MLP. The activation's output is also the second linear layer's input."""
        spelled_out = 7 if self.clamp else 4 - self.relu
        count = (3 if "swiglu" in part.profile.fused else spelled_out) if self.gated else 2 - self.relu
        return (count - 1 + with_activation * part.input_share) * self._inner_bytes(part)

    def _inner_bytes(self, part: Slice) -> float:
        return part.tokens(self.length) * self.width / part.tp * part.element_bytes
