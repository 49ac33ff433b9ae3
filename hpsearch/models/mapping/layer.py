"""Maps one layer to blocks. Each finder takes the weights that it recognises, and the rest are replicated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest

from hpsearch.core.model import Layer, parameters_of
from hpsearch.models.blocks import Attention, Block, Mlp, Norm
from hpsearch.models.mapping.attention import latent_attention, other_attention, plain_attention
from hpsearch.models.mapping.blocks import Approximated, Streams, Unmapped
from hpsearch.models.mapping.mlp import experts, mlp
from hpsearch.models.mapping.recurrent import recurrent
from hpsearch.models.mapping.site import INDEXER, Found, Site, found, is_within
from hpsearch.models.mapping.survey import Part, Weight

_MOST_NAMES = 3


def _norm(site: Site) -> Found | None:
    if "Norm" not in site.module.kind:
        return None
    if weight := next((one for one in site.weights if one.shape == (site.hidden,)), None):
        return found(Norm(length=site.length, hidden=site.hidden, rms=not site.has_bias(weight)), weight)
    if site.weights or "." in site.module.path:  # a weightless norm's width is unknown unless it is a direct child
        return None
    return found(Norm(length=site.length, hidden=site.hidden, rms="RMS" in site.module.kind, learned=False))


# Experts come before MLPs, which would take the shared expert. Exact finders come before the approximate one.
_FINDERS: tuple[Callable[[Site], Found | None], ...]
_FINDERS = (experts, recurrent, latent_attention, plain_attention, mlp, other_attention, _norm)


@dataclass(frozen=True, kw_only=True)
class Mapped:
    part: Part
    length: int
    hidden: int
    blocks: tuple[tuple[str, Block], ...]  # each with the path of its module
    left: tuple[Weight, ...]

    @property
    def matrices_left(self) -> list[Weight]:
        return [weight for weight in self.left if weight.use != "other"]

    @property
    def approximated(self) -> dict[str, Approximated]:
        return {path: block for path, block in self.blocks if isinstance(block, Approximated)}

    @property
    def without_tp(self) -> str | None:
        """Why TP cannot split this layer. Trainers replicate indexers, but a leftover norm may span a split axis."""
        names = (one.name for one in self.left if one.use != "other" or "norm" in one.name.lower())
        unknown = [name for name in names if INDEXER not in name and not self._gates_heads(name)]
        return _unknown(list(self.approximated) or unknown)

    @property
    def without_cp(self) -> str | None:
        if reason := self.without_tp or _unknown([weight.name for weight in self.matrices_left]):
            return reason
        has_plain_kernel = any(isinstance(block, Attention) and not block.has_flash_kernel for _, block in self.blocks)
        return "transformers has no flash kernel for this model's attention" if has_plain_kernel else None

    def layer(self, streams: int = 1) -> Layer:
        """The blocks in the usual order, which module order does not show: a norm before each branch, MLPs last."""
        blocks = [block for _, block in self.blocks]
        norms = [block for block in blocks if isinstance(block, Norm)]
        branches = sorted((one for one in blocks if not isinstance(one, Norm)), key=lambda one: isinstance(one, Mlp))
        mixing = [Streams(length=self.length, hidden=streams * self.hidden)] * len(branches) * (streams > 1)
        rest = Unmapped(
            length=self.length,
            hidden=self.hidden,
            count=self.part.parameters - parameters_of(blocks),
            matrices=tuple((weight.outputs, weight.inputs) for weight in self.matrices_left),
            without_tp=self.without_tp,
            without_cp=self.without_cp,
        )
        return (*mixing, rest, *(block for pair in zip_longest(norms, branches) for block in pair if block))

    def _gates_heads(self, name: str) -> bool:
        """Whether the weight is a gate with one value for each head, which is too small to be worth splitting."""
        heads = [
            block.heads for path, block in self.blocks if isinstance(block, Attention) and name == f"{path}.g_proj"
        ]
        return any(weight.name == name and weight.outputs in heads for weight in self.left)


def mapped(part: Part, length: int, hidden: int, has_flash_kernel: bool) -> Mapped:
    left, blocks = list(part.weights), list[tuple[str, Block]]()
    for finder in _FINDERS:
        for module in part.modules:
            if finder is other_attention and any(_is_attention_in(module.path, *one) for one in blocks):
                continue
            own = tuple(weight for weight in left if is_within(weight.name, module.path))
            sizes = {"length": length, "hidden": hidden}
            if match := finder(Site(part=part, module=module, weights=own, has_flash_kernel=has_flash_kernel, **sizes)):
                blocks.append((module.path, match.block))
                taken = {name for weight in match.weights for name in (weight.name, f"{weight.name}.bias")}
                left = [weight for weight in left if weight.name not in taken]
    return Mapped(part=part, length=length, hidden=hidden, blocks=tuple(blocks), left=tuple(left))


def listed(names: Iterable[str]) -> str:
    """Lists the first few names for a message. Weights of one module, such as an indexer, appear as that module."""
    *first, last = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
    if len(first) >= _MOST_NAMES:
        first, last = first[:_MOST_NAMES], "others"
    return f"{', '.join(first)} and {last}" if first else last


def _is_attention_in(module: str, path: str, block: Block) -> bool:
    return isinstance(block, Attention | Approximated) and (is_within(path, module) or is_within(module, path))


def _unknown(names: list[str]) -> str | None:
    return f"hpsearch does not know how to split {listed(names)}" if names else None
