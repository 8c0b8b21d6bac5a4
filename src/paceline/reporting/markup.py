"""HTML and SVG elements, the frame of a report, and formatted numbers.

Text is escaped unless it was made here, so a run's name can never become markup.
"""

import html
from collections.abc import Iterable, Sequence
from datetime import date
from importlib.resources import files
from pathlib import Path

from paceline.provenance import has_stamp, stamp
from paceline.runs import migrate
from paceline.version import __version__

_TITLE_END = " · Paceline"
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; "
    'img-src data:"><link rel="icon" href="data:,">'
)

NOTHING = "–"


class Markup(str):
    """Text that is HTML already."""

    __slots__ = ()


def join(children: Iterable[object]) -> Markup:
    """Concatenate children into markup, escaping those that are not markup yet."""
    return Markup(
        "".join(child if isinstance(child, Markup) else html.escape(str(child)) for child in children)
    )


def element(tag: str, *children: object, **attributes: object) -> Markup:
    """Return an element. In an attribute's name, `_` stands for a hyphen, and a final one is dropped."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{tag}{pairs}>{join(children)}</{tag}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "numbers") -> Markup:
    head = element("thead", element("tr", *(element("th", cell) for cell in header)))
    body = element("tbody", *(element("tr", *(element("td", cell) for cell in row)) for row in rows))
    return element("div", element("table", head, body, class_=kind), class_="card scrolls")


def document(title: str, extent: str, *sections: Markup, kind: str = "report") -> str:
    """Return a whole page, stamped as an output of that `kind`. `extent` begins the byline."""
    byline = f"{extent} · {date.today()} · Paceline {__version__}"
    body = element("main", element("header", element("h1", title), element("p", byline)), *sections)
    style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = element("head", Markup(_HEAD), element("title", title + _TITLE_END), element("style", style))
    page = f"{element('html', head, element('body', body), lang='en')}\n"
    return f"<!doctype html><!-- {stamp(kind, page.encode(errors='replace'))} -->\n{page}"


def is_report(path: Path) -> bool:
    """Return True if the file is a report that nobody has edited."""
    content = path.read_bytes()
    return has_stamp("report", content) or migrate.is_old_report(content)


def section(title: str, note: str, *content: Markup) -> Markup:
    """Return a section, or nothing if all its content is empty."""
    if not any(content):
        return Markup()
    return element("section", element("h2", title), element("p", note) if note else "", *content)


def grid(figures: Iterable[Markup], kind: str) -> Markup:
    content = join(figures)
    return element("div", content, class_=f"figures {kind}") if content else content


def swatch(name: str, paint: str) -> Markup:
    return element("span", element("i", style=f"background:{paint}"), name, class_="name")


def definitions(entries: Iterable[tuple[str, str]]) -> Markup:
    pairs = (element("div", element("dt", name), element("dd", value)) for name, value in entries)
    return element("dl", *pairs, class_="card")


def rounded(value: float | None) -> str:
    """Format a number with four significant digits, or as a whole number from 1,000 on."""
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def time_unit(seconds: float) -> tuple[str, int]:
    """Return the unit that suits this much time, and its length in seconds."""
    if seconds < 300:
        return "s", 1
    return ("min", 60) if seconds < 3 * 3600 else ("h", 3600)


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 run" or "3 runs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
