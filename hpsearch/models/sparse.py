"""The base of current mixtures of experts, which can have dense layers among the sparse ones, and shared experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from hpsearch.core.limits import MOST_EXPERTS
from hpsearch.models.blocks import Experts, Mlp, Router
from hpsearch.models.blocks.experts import PLAIN_ROUTER
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.llama import LlamaLike
from hpsearch.models.pattern import Pattern

DENSE, SPARSE = "dense", "sparse"
_ALL_SPARSE = Pattern(repeated=(SPARSE,))


@dataclass(frozen=True, kw_only=True)
class Sparse(LlamaLike):
    """`ffn_hidden_size` is the FFN size of one routed expert."""

    balances_stages = True
    scaled_with_width: ClassVar[tuple[str, ...]] = ("ffn_hidden_size", "dense_ffn_size", "shared_ffn_size")
    experts_keys: ClassVar[tuple[str, ...]] = ("num_local_experts", "num_experts")  # its config's own key comes first

    dense_ffn_size: int = 0
    shared_ffn_size: int = 0  # of all shared experts together
    mlp_pattern: Pattern = _ALL_SPARSE
    router: Router = PLAIN_ROUTER

    @classmethod
    def experts_of(cls, config: ConfigJson, count: int, per_token: int) -> dict[str, Any]:
        """Reads the number of experts and the experts per token, given a family's defaults."""
        key = next((key for key in cls.experts_keys if config.values.get(key) is not None), cls.experts_keys[0])
        return {
            "num_experts": config.whole(key, count, MOST_EXPERTS),
            "experts_per_token": config.whole("num_experts_per_tok", per_token, MOST_EXPERTS),
        }

    @property
    def shared_width(self) -> int:
        return self.shared_ffn_size

    def mlp(self) -> Mlp:
        experts = super().mlp()
        if not isinstance(experts, Experts):
            return experts
        return replace(experts, router=self.routing(), shared_width=self.shared_width)

    def dense_mlp(self) -> Mlp:
        return replace(self, num_experts=0, ffn_hidden_size=self.dense_ffn_size).mlp()

    def mlps(self) -> Sequence[Mlp]:
        by_type = {DENSE: self.dense_mlp(), SPARSE: self.mlp()}
        return [by_type[name] for name in self.mlp_pattern.spelled_out(self.num_layers)]

    def routing(self) -> Router:
        """The router, without its expert groups if they do not suit the current number of experts."""
        router = self.router
        size, left_over = divmod(self.num_experts, router.groups)
        suits = not left_over and size > 1 and size * router.groups_per_token >= self.experts_per_token
        return router if suits else replace(router, groups=1, groups_per_token=1)

    def layers_that_are(self, wanted: str) -> list[int]:
        return [layer for layer, name in enumerate(self.mlp_pattern.spelled_out(self.num_layers)) if name == wanted]

    def transformers_keys(self) -> dict[str, Any]:
        experts = {self.experts_keys[0]: self.num_experts, "num_experts_per_tok": self.experts_per_token}
        return super().transformers_keys() | (experts if self.num_experts else {})


def every(step: int, wanted: str, others: str) -> Pattern:
    """A pattern in which every `step`-th layer has the type `wanted`."""
    return Pattern(repeated=(*[others] * (step - 1), wanted))


def grouped_router(config: ConfigJson, groups: int, groups_per_token: int, scale: float) -> Router:
    """Reads a DeepSeek-V3 router, given a family's defaults. A bias balances its experts instead of a loss."""
    groups = config.whole("n_group", groups, MOST_EXPERTS)
    return Router(
        score="sigmoid",
        normalized=config.flag("norm_topk_prob", True),
        scale=config.positive("routed_scaling_factor") or scale,
        groups=groups,
        groups_per_token=min(config.whole("topk_group", groups_per_token, MOST_EXPERTS), groups),
        balancing_bias=True,
        in_fp32=True,
        balancing_loss=config.coefficient("aux_loss_alpha"),
    )


def grouped_router_keys(router: Router) -> dict[str, Any]:
    return {
        "n_group": router.groups,
        "topk_group": router.groups_per_token,
        "norm_topk_prob": router.normalized,
        "routed_scaling_factor": float(router.scale),
    }
