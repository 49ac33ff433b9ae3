"""The structure of a model that transformers built, as plain data. worker/survey.py collects it."""

import math
from dataclasses import dataclass
from typing import Literal

from hpsearch.models.pattern import Pattern

Settings = tuple[tuple[str, int], ...]  # facts that weight shapes do not show, such as the head size
Use = Literal["matrix", "experts", "convolution", "other"]


@dataclass(frozen=True)
class Weight:
    name: str  # its path within its part, without a final "weight"
    shape: tuple[int, ...]  # a matrix has its outputs first, and the weights of experts have the experts first
    use: Use

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True)
class Module:
    path: str
    kind: str  # the name of its class
    settings: Settings = ()


@dataclass(frozen=True, kw_only=True)
class Part:
    """A layer, or what lies before or after the layers."""

    modules: tuple[Module, ...]  # children come before their parents, so the part itself is last
    weights: tuple[Weight, ...]
    settings: Settings = ()  # from the config, for any setting that its modules lack
    borrowed: int = 0  # how many of its parameters belong to an earlier layer

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights) - self.borrowed


@dataclass(frozen=True, kw_only=True)
class Survey:
    auto_class: str  # the transformers class that builds it for a trial
    kinds: tuple[Part, ...]  # the distinct layers
    order: Pattern  # the layers in order, each as its index in `kinds`
    depth: int
    before: Part  # `before` and `after` are the rest of the language model, without the embedding and the head
    after: Part
    table: tuple[int, int]  # rows and width
    head: tuple[int, int]
    head_bias: bool
    is_tied: bool
    parameters: int
    towers: int  # the parameters outside the language model
    streams: int  # the width of the activations between layers, as a multiple of the hidden size
    repeats_layers: bool  # a token passes through some layers several times
    omissions: tuple[str, ...] = ()  # one sentence for each feature that the config has but the built model lacks
