"""Puts report.html together from the stored parts."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from hpsearch.core.files import write_atomically
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.page.rendering import render

_OPENING = re.compile(r'\s*<article class="part" id="([^"]*)" data-label="([^"]*)"')


@dataclass(frozen=True)
class _Part:
    html: Markup
    anchor: str | None = None  # a part that the first release stored has neither of these
    label: str | None = None


def write_page(folder: ResultsFolder, title: str, *, has_just_compared: bool = False) -> None:
    """A comparison leads the page only when it is the latest result. Otherwise it comes last, marked as earlier."""
    searches, comparison = list(map(_read, folder.page_parts())), _comparison(folder)
    if not searches and not comparison:
        folder.page.unlink(missing_ok=True)
        return
    leads = has_just_compared or not searches
    parts = [*comparison, *searches] if leads else [*searches, *comparison]
    write_atomically(folder.page, render("report", title=title, parts=parts, is_comparison_earlier=not leads))


def comparison_stamp(folder: ResultsFolder) -> str:
    """Ties a comparison's part to the scaling.csv that it shows."""
    return hashlib.sha256(folder.scaling.read_bytes()).hexdigest() if folder.scaling.exists() else "absent"


def _comparison(folder: ResultsFolder) -> list[_Part]:
    """Returns the stored comparison, unless its scaling.csv has been replaced or removed since."""
    if not folder.comparison_part.exists():
        return []
    part = _read(folder.comparison_part)
    return [part] * (f'data-stamp="{comparison_stamp(folder)}"' in part.html)


def _read(path: Path) -> _Part:
    html = path.read_text("utf-8", "surrogateescape")
    opening = _OPENING.match(html)
    return _Part(Markup(html), *(opening.groups() if opening else ()))
