"""A model as megatron-core sees it: one block of each type, whose settings hold for all layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from hpsearch.core.model import Model
from hpsearch.models.blocks import Attention, Block, Experts, GatedDeltaNet, Mamba2, Mlp, Norm

_Block = TypeVar("_Block", bound=Block)
# The letters of a hybrid's layer pattern.
LETTERS: dict[type[Block], str] = {Mamba2: "M", Attention: "*", Mlp: "-", Experts: "E"}


@dataclass(frozen=True)
class Blocks:
    """One block of each type. A plain block stands in for a norm, an attention or an MLP that the model lacks."""

    norm: Norm
    attention: Attention
    mlp: Mlp
    dense: Mlp | None
    experts: Experts | None
    linear: GatedDeltaNet | None
    mamba: Mamba2 | None
    window: int | None


def among(blocks: Iterable[Block], kind: type[_Block]) -> list[_Block]:
    return [block for block in blocks if isinstance(block, kind)]


def first(blocks: Iterable[Block], kind: type[_Block]) -> _Block | None:
    return next(iter(among(blocks, kind)), None)


@lru_cache(maxsize=64)  # the rules call this for every layout
def blocks_of(model: Model) -> Blocks:
    blocks, attentions = model.layer_blocks, among(model.layer_blocks, Attention)
    size: dict[str, Any] = {"length": model.seq_length, "hidden": model.hidden_size}
    plain: dict[str, Any] = size | {"bias": False, "dropout": False}
    unused = Attention(**plain, heads=model.num_heads, kv_heads=model.num_heads, head_dim=0, qkv_bias=False)
    return Blocks(
        norm=first(blocks, Norm) or Norm(**size, rms=True),
        attention=max(attentions, key=lambda attention: attention.rotary, default=unused),
        mlp=first(blocks, Mlp) or Mlp(**plain, width=0, gated=False),
        dense=next((mlp for mlp in among(blocks, Mlp) if not isinstance(mlp, Experts)), None),
        experts=first(blocks, Experts),
        linear=first(blocks, GatedDeltaNet),
        mamba=first(blocks, Mamba2),
        window=next((attention.window for attention in attentions if attention.window), None),
    )


def kind_of(model: Model) -> str:
    """Returns "gpt", "bert" or "t5", each of which has its own training script. A hybrid counts as a GPT."""
    return "t5" if model.num_decoder_layers else "gpt" if blocks_of(model).attention.causal else "bert"


@lru_cache(maxsize=64)
def is_hybrid(model: Model) -> bool:
    """Returns whether each layer is a norm and a single block, which Megatron writes as one letter."""
    are_single = (len(layer) == 2 and type(layer[0]) is Norm and letters(layer) for layer in model.distinct_layers)
    return not model.inspected and all(are_single)


def letters(blocks: Iterable[Block]) -> str:
    return "".join(LETTERS.get(type(block), "") for block in blocks)
