"""The frame of a report: the document, its sections and its grids of figures."""

from collections.abc import Iterable
from datetime import date
from importlib.resources import files
from pathlib import Path

from paceline.provenance import has_stamp, stamp
from paceline.reporting.markup import Markup, element, join
from paceline.version import __version__

_TITLE_END = " · Paceline"
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; "
    'img-src data:"><link rel="icon" href="data:,">'
)


def document(title: str, extent: str, *sections: Markup) -> str:
    byline = f"{extent} · {date.today()} · Paceline {__version__}"
    body = element("main", element("header", element("h1", title), element("p", byline)), *sections)
    style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = element("head", Markup(_HEAD), element("title", title + _TITLE_END), element("style", style))
    page = f"{element('html', head, element('body', body), lang='en')}\n"
    return f"<!doctype html><!-- {stamp('report', page.encode(errors='replace'))} -->\n{page}"


def is_report(path: Path) -> bool:
    """Whether it is a report that nobody has edited. Those of 0.2.0 have no stamp, and only a title."""
    content = path.read_bytes()
    if content.startswith(b"<!doctype html>\n"):
        return f"{_TITLE_END}</title>".encode() in content
    return has_stamp("report", content)


def section(title: str, note: str, *content: Markup) -> Markup:
    """A section, or nothing if all its content is empty."""
    if not any(content):
        return Markup()
    return element("section", element("h2", title), element("p", note) if note else "", *content)


def grid(figures: Iterable[Markup], kind: str) -> Markup:
    content = join(figures)
    return element("div", content, class_=f"figures {kind}") if content else content


def definitions(entries: Iterable[tuple[str, str]]) -> Markup:
    pairs = (element("div", element("dt", name), element("dd", value)) for name, value in entries)
    return element("dl", *pairs, class_="card")
