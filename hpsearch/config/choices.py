"""The type of a key whose values are the names in a registry."""

from collections.abc import Iterable
from typing import Any, Literal

from hpsearch.core.fields import AnyCase


def one_of(names: Iterable[str]) -> Any:
    return AnyCase[Literal[tuple(names)]]  # type: ignore[misc]
