"""Writing rows as CSV, when the columns are known only after the last row."""

import codecs
import csv
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paceline.errors import InputError, printable
from paceline.provenance import check_replaceable, output_file, writing

AddRow = Callable[[Mapping[str, Any]], None]


@contextmanager
def csv_file(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[AddRow]:
    """Yield a function that adds a row. Rows wait on disk, and replace `path` if the block ends well."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != ".csv":
        raise InputError(f"A CSV file's name must end in .csv, not {str(path)!r:.60}.")
    target = Path(path).expanduser()
    names: dict[str, None] = {}
    check_replaceable(target, overwrite)

    def add(row: Mapping[str, Any]) -> None:
        names.update(dict.fromkeys(row))
        with writing(target):
            print(json.dumps(row), file=waiting)

    with ExitStack() as stack:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            waiting = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", dir=target.parent))
        yield add
        with output_file(target, overwrite) as file:
            waiting.seek(0)
            writer = csv.writer(codecs.getwriter("utf-8")(file))
            writer.writerow(map(_cell, names))
            writer.writerows([_cell(row.get(name)) for name in names] for row in map(json.loads, waiting))


def _cell(value: Any) -> Any:
    """Return a value for a cell. Text is escaped, so that no spreadsheet or terminal executes it."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
