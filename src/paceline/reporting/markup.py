"""HTML and SVG elements. Text is escaped unless it was made here, so a run's name can never be markup."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """Text that is HTML already."""

    __slots__ = ()


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(each if isinstance(each, Markup) else html.escape(str(each)) for each in children))


def element(tag: str, *children: object, **attributes: object) -> Markup:
    """An underscore in an attribute's name stands for a hyphen, and one at its end is dropped."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{tag}{pairs}>{join(children)}</{tag}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "numbers") -> Markup:
    head = element("thead", element("tr", *(element("th", cell) for cell in header)))
    body = element("tbody", *(element("tr", *(element("td", cell) for cell in row)) for row in rows))
    return element("div", element("table", head, body, class_=kind), class_="card scrolls")
