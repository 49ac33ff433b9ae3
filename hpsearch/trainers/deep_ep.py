"""Finds which dispatchers the trainer's deep_ep package has. Its builds export different buffer classes."""

import re
from contextlib import suppress

from hpsearch.core.files import tail
from hpsearch.core.recipe import Recipe


def installed_libraries(recipe: Recipe, **buffers: str) -> list[str]:
    """Each keyword names a library, and its value is the class that the trainer imports for that library."""
    if not recipe.installation:
        return []
    with suppress(OSError):
        exported = re.findall(r"\w+", tail(recipe.installation.packages / "deep_ep" / "__init__.py"))
        return [library for library, buffer in buffers.items() if buffer in exported]
    return []
