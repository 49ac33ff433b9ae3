"""Fills the page's templates. Whatever they are given is escaped."""

import math
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from hpsearch.core.money import amount
from hpsearch.report.terminal import figure

_HERE = Path(__file__).parent
_TEMPLATES = Environment(loader=FileSystemLoader(_HERE / "templates"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters |= {"figure": figure, "amount": amount}
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.html.j2").render(values, embedded=_embedded)


def rounded(value: Any, digits: int = 5) -> Any:
    """Shortens a float for the page's JSON, which has no infinity. Any other value is returned as it is."""
    if not isinstance(value, float):
        return value
    return (float(f"{value:.{digits}g}") or 0) if math.isfinite(value) else None


@cache
def _embedded(pattern: str) -> Markup:
    """Joins our own scripts or styles. A browser would try to fetch a source map, so its address is left out."""
    texts = (path.read_text("utf-8") for path in sorted(_HERE.glob(pattern)))
    return Markup("\n".join(text.partition("//# sourceMappingURL=")[0] for text in texts))
