"""A mixture of experts, with its router and any experts that all tokens share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from hpsearch.core import options
from hpsearch.core.operations import Dispatch, Exchange, Matmul, Operation, Pointwise, Recomputed, Scope, Slice
from hpsearch.core.profile import Profile
from hpsearch.models.blocks.mlp import Mlp


@dataclass(frozen=True, kw_only=True)
class Router:
    """How a token chooses and weights its experts. The defaults are Mixtral's."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # the chosen experts' weights add up to 1, before they are scaled
    scale: float = 1
    groups: int = 1  # the groups of experts; a token may reach only `groups_per_token` of them
    groups_per_token: int = 1
    balancing_bias: bool = False  # added to the scores for selection only, and updated from the load, not by gradients
    bias: bool = False  # a learned bias on the router's logits
    weighs_inputs: bool = False  # the weights multiply the experts' inputs instead of their outputs
    in_fp32: bool = False
    balancing_loss: float | None = None  # the auxiliary loss's coefficient, if the config has one


PLAIN_ROUTER = Router()


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """A router, and MLPs of which each token visits a few. All ranks wait for the rank that gets the most tokens."""

    count: int
    per_token: int
    router: Router = PLAIN_ROUTER
    shared_width: int = 0  # the FFN size of a shared expert that every token also visits
    shared_gate: bool = False  # a learned gate on the shared expert's output
    latent: int | None = None  # tokens are projected down to this width before they go to the experts

    def sizes(self) -> dict[str, int]:
        return {"expert_ffn_size": self.width, "num_experts": self.count, "experts_per_token": self.per_token}

    def tp_refusal(self, tp: int, profile: Profile) -> str | None:
        return self.split_refusal(tp, tp, profile)

    def split_refusal(self, tp: int, etp: int, profile: Profile) -> str | None:
        if self.shared_width % tp:
            return f"TP {tp} does not divide the shared expert's FFN size {self.shared_width}"
        reason = super().tp_refusal(etp, profile)
        return reason and "E" * (etp != tp) + reason

    @property
    def recomputable(self) -> int:
        return options.LAYERNORM | options.MOE_ACT | options.MOE | options.SHARED_EXPERTS * bool(self.shared_width)

    def ep_refusal(self, ep: int) -> str | None:
        return f"EP {ep} does not divide the {self.count} experts" if self.count % ep else None

    @cached_property
    def shared(self) -> Mlp | None:
        same = {name: getattr(self, name) for name in ("length", "hidden", "gated", "activation", "clamp", "bias")}
        return Mlp(**same, width=self.shared_width, dropout=False) if self.shared_width else None

    def parameters(self, part: Slice) -> float:
        whole = self.hidden * (self.count + self.shared_gate + 2 * (self.latent or 0)) + self.count * self.router.bias
        return self.expert_parameters(part) + whole + (shared.parameters(part) if (shared := self.shared) else 0)

    def expert_parameters(self, part: Slice) -> float:
        return self._held(part) * Mlp.parameters(self._routed, _of_experts(part))

    def operations(self, part: Slice) -> list[Operation]:
        routing, experts, shared = self._routing(part), self._visiting(part), self._sharing(part)
        again = [*routing, *experts, *shared] if part.recompute & options.MOE else []
        if not again and part.recompute & options.MOE_ACT:
            again.append(Pointwise(part.busiest * self._inner_bytes(self._arrived(part)), (2 + self.gated, 0)))
        if part.recompute & options.SHARED_EXPERTS and not part.recompute & options.MOE:
            again += shared
        fixed = options.LAYER_GRAPHS if part.drops_tokens else options.FULL_GRAPH  # a graph needs fixed shapes
        return [
            Scope(options.ROUTER_GRAPHS),
            *routing,
            *shared,
            Scope(fixed, waits=not part.drops_tokens),
            *experts,
            *map(Recomputed, again),
            *self._normed_again(part),
            self._residual_sum(part),
        ]

    def saved_bytes(self, part: Slice) -> float:
        inputs = 0 if part.recompute & options.LAYERNORM else self._saved_input_bytes(part) / part.input_share
        return inputs + (0 if part.recompute & options.MOE else self._saved_inside(part, part.fullest))

    def scratch_bytes(self, part: Slice) -> float:
        is_fused, arrived = "experts" in part.profile.fused, self._arrived(part)
        copies = (1 + self.gated) / (1 if is_fused or part.stock else self._held(part))
        copies += part.stock and self.bias and not is_fused  # transformers looks up a bias for each routed token
        gradients = max(copies * self._inner_bytes(arrived), 2 * self._routed.gathered_bytes(arrived))
        again = self._saved_inside(part.but(recompute=0), part.busiest) if part.recompute else 0
        kept = 0 if part.recompute & options.MOE or not part.recompute else self._saved_inside(part, part.busiest)
        return self.residual_bytes(part) + part.busiest * gradients + again - kept

    def _routing(self, part: Slice) -> list[Operation]:
        tokens = self._routing_tokens(part)
        latents = (
            [Matmul(tokens, self.latent, self.hidden), Matmul(tokens, self.hidden, self.latent)] if self.latent else []
        )
        return [
            Matmul(tokens, self.count, self.hidden, role="head"),
            Pointwise(4 * tokens * self.count, passes=(6, 6), kernels=(10, 6)),  # top-k, and counts per expert
            *latents,
        ]

    def _visiting(self, part: Slice) -> list[Operation]:
        """The operations from sorting the tokens by expert to restoring their original order."""
        expert, held, arrived, routed = self._routed, self._held(part), self._arrived(part), self._routed_bytes(part)
        each, is_fused = part.busiest * arrived.tokens(self.length) / held, "experts" in part.profile.fused
        experts = expert._body(arrived, each, held) if is_fused else expert._body(arrived, each) * held
        reach = self.router.groups_per_token / self.router.groups
        crossing: list[Operation] = [Dispatch(part.busiest * routed / self.per_token, self.per_token, reach)]
        if part.ep > 1 and part.dispatcher == options.ALLTOALL:  # the tokens arrive ordered by sender
            crossing.append(Pointwise(part.busiest * routed, (2, 2)))
        # Tokens that are gathered after routing are gathered once for each expert that they visit.
        gathered, among = (expert, arrived) if self._gathers_late(part) else (self, part)
        inside = [*gathered._enter_tensor_parallel(among), *experts, *gathered._leave_tensor_parallel(among)]
        inside = [replace(one, axis="etp") if isinstance(one, Exchange) and among is arrived else one for one in inside]
        if part.dispatcher == options.HYBRIDEP:  # its kernels sort the tokens in transit
            return [*crossing, *inside, *crossing]
        sorting = Pointwise(routed, passes=(2, 3), kernels=(1, 2))
        weighing = Pointwise(routed, (1.2, 1.2)) if is_fused else Pointwise(routed, passes=(4, 7), kernels=(3, 4))
        return [sorting, *crossing, *inside, *crossing, weighing]

    def _saved_inside(self, part: Slice, load: float) -> float:
        """The saved bytes of the experts' inputs and activations, and of their outputs for the router's gradient."""
        arrived, is_fused, shared = self._arrived(part), "experts" in part.profile.fused, self.shared
        inputs = self._routed.gathered_bytes(arrived) * part.input_share
        inner = self._saved_inner_bytes(arrived, with_activation=not part.recompute & options.MOE_ACT)
        own = (self.shared_gate * self.hidden + (self.latent or 0)) * part.element_bytes
        if self.router.in_fp32 and part.element_bytes < 4 and not is_fused:
            own += 4 * self.hidden  # an fp32 copy of the router's input
        if part.stock and not self.router.weighs_inputs and not is_fused:
            own += self.per_token * (self.latent or self.hidden) * part.element_bytes  # the outputs, sorted back
        outputs = 0 if is_fused else self._routed_bytes(part)  # a fused activation applies the router's weights
        sharing = shared._saved_inner_bytes(part) if shared and not part.recompute & options.SHARED_EXPERTS else 0
        return load * (inputs + inner) + outputs + self._routing_tokens(part) * own + sharing

    def _arrived(self, part: Slice) -> Slice:
        """A rank's slice of the routed experts, whose micro-batch is a balanced share of the routed tokens."""
        visits = part.mbs * self.per_token * part.expert_tp
        return _of_experts(part).but(mbs=visits, cp=part.cp * part.tp, sequence_parallel=self._gathers_late(part))

    @cached_property
    def _routed(self) -> Self:
        """This block with the hidden size that the routed experts see."""
        return replace(self, hidden=self.latent) if self.latent else self

    def _sharing(self, part: Slice) -> list[Operation]:
        if not (shared := self.shared):
            return []
        operations = [*shared._body(part, part.tokens(self.length)), Pointwise(self.residual_bytes(part), (3, 2))]
        if self.shared_gate:
            gate = Matmul(self._routing_tokens(part), 1, self.hidden, role="head")
            operations += [gate, Pointwise(self.residual_bytes(part), (2, 5), (2, 3))]
        if self._gathers_late(part):  # otherwise it reuses the tokens that were gathered for the router
            return [*self._enter_tensor_parallel(part), *operations, *self._leave_tensor_parallel(part)]
        return operations

    def _held(self, part: Slice) -> int:
        return self.count // part.ep

    def _gathers_late(self, part: Slice) -> bool:
        return bool(part.etp) or (part.sequence_parallel and part.profile.routes_own_tokens)

    def _routing_tokens(self, part: Slice) -> float:
        return part.residual_tokens(self.length) if self._gathers_late(part) else part.tokens(self.length)

    def _routed_bytes(self, part: Slice) -> float:
        return self.per_token * self._routing_tokens(part) * (self.latent or self.hidden) * part.element_bytes


def _of_experts(part: Slice) -> Slice:
    return part.but(tp=part.etp, etp=0) if part.etp else part
