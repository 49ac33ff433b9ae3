"""The keys that list a knob's values. They come from core/knobs.py, and each is `auto` unless it is set."""

import math
from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated, Any

from pydantic import Field, create_model

from hpsearch.core.errors import InputError
from hpsearch.core.fields import Many, Section, Whole, words_of
from hpsearch.core.knobs import WITH_KEYS, Knob

KNOB_DEFAULTS = {f"search_config.{knob.key}": "auto" for knob in WITH_KEYS}


def knob_keys(section: str) -> Any:
    """Builds a base class with the knobs' keys for one section of search_config."""
    keys: dict[str, Any] = {}
    for knob in WITH_KEYS:
        parent, _, name = str(knob.key).rpartition(".")
        if parent == section:
            numbers = Many[Annotated[Whole, Field(ge=knob.least, le=knob.most)]]
            keys[name] = (words_of(knob) if knob.words else numbers, ...)
    return create_model("KnobKeys", __base__=Section, **keys)


def listed_values(search_config: Section, knobs: Iterable[Knob], most: int) -> dict[str, tuple[int, ...]]:
    """Returns the values of each knob that is not on auto. `most` limits the number of their combinations."""
    listed = {knob.name: values for knob in knobs if (values := attrgetter(str(knob.key))(search_config))}
    if (count := math.prod(map(len, listed.values()))) > most:
        raise InputError(f"The lists of sizes make {count:,} candidates, and the limit is {most:,}. List fewer.")
    return listed
