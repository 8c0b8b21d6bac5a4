"""Reading named columns of numbers from a CSV file, as a logger or a spreadsheet has saved it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import InputError, import_extra, logger, suggest
from paceline.machine import require_memory
from paceline.spaces import Array

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS, _MOST_TITLE_ROWS = 2**20, 100
_CELLS_A_CHUNK = 2**19
_DECIMAL_COMMA = re.compile(r"\W?(0,\d+|\d{4,},\d+|\d+,(\d\d?|\d{4,})|\d+,\d+[eE].*)")  # Not 1,234.
_TOTALS = re.compile(
    r"((grand |sub)?totals?|totale|totaal|sum|summe|somme|suma|gesamt|average|mean|min|max)\W*", re.IGNORECASE
)
_MOST_TOTALS = 5
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_WORDS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Readings:
    """A table's rows that are not blank, sorted by group and otherwise in the file's order."""

    values: dict[Any, Array]
    """By field: float32 [rows, columns] with NaN for no reading, or objects [rows] with None."""
    columns: Mapping[Any, Sequence[str]]
    labels: list[Array]
    """For each column of labels, a number for each row that is the same where the labels are."""
    groups: Array
    row_numbers: Array
    """As a spreadsheet shows them."""


class CsvTable:
    """A file whose header is the row that has the most of the `wanted` names."""

    def __init__(self, path: Path, wanted: Sequence[str], advice: str = "") -> None:
        self._path, self._advice = path, advice
        with self._reading(), path.open(encoding="utf-8-sig", newline="") as file:
            head = file.read(_HEAD_CHARACTERS)
            tables = {
                delimiter: list(
                    csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
                )
                for delimiter in _DELIMITERS
                if delimiter in head[: _HEAD_CHARACTERS // 8] or delimiter == ","
            }
        keys = set(map(_key, wanted))
        ranks = {
            (delimiter, number): (len(keys & set(map(_key, row))), sum(cell[:1].isalpha() for cell in row))
            for delimiter, rows in tables.items()
            for number, row in enumerate(rows[:_MOST_TITLE_ROWS])
        }
        if not head.strip():
            raise InputError(f"{path} is empty.")
        self._delimiter, self._titles = max(ranks, key=ranks.__getitem__)
        self._header, *self._first_rows = tables[self._delimiter][self._titles :]
        self._keys = list(map(_key, self._header))
        for name in wanted:
            self._index(name)

    def has(self, name: str) -> bool:
        return _key(name) in self._keys

    def read(
        self,
        fields: Mapping[Any, Sequence[str]],
        labels: Sequence[str] = (),
        lists: Collection[Any] = (),
        groups: tuple[str, Sequence[str]] | None = None,
        optional: Collection[Any] = (),
    ) -> Readings:
        """Read each field's columns. The one column of those in `lists` holds JSON.

        `groups` is a column and the values in it whose rows are wanted. In `optional` fields, empty is 0.
        """
        columns = {key: list(map(self._index, names)) for key, names in fields.items()}
        label_columns = list(map(self._index, labels))
        group_column = self._index(groups[0]) if groups else None
        decimal = self._decimal([index for key, own in columns.items() if key not in lists for index in own])

        parts: dict[Any, list[Array]] = {key: [] for key in (*columns, *label_columns, "groups", "rows")}
        for chunk in self._chunks(decimal, [*label_columns, *([group_column] if groups else [])]):
            found = np.zeros(len(chunk), np.int16)
            if groups:
                found = chunk[group_column].str.strip().map({name: at for at, name in enumerate(groups[1])})
                chunk, found = chunk[found.notna()], found.dropna().to_numpy(np.int16)
            for key, own in columns.items():
                if key in optional:
                    chunk = chunk.fillna(
                        {index: 0 if chunk[index].dtype.kind == "f" else "0" for index in own}
                    )
                read = self._lists(chunk[own[0]]) if key in lists else self._numbers(chunk, own, decimal)
                parts[key].append(read)
            for index in label_columns:
                parts[index].append(
                    np.array([hash(text.strip()) for text in chunk[index].fillna("")], np.int64)
                )
            parts["groups"].append(found)
            parts["rows"].append(chunk.index.to_numpy(np.int32))
            size = sum(part.nbytes for own_parts in parts.values() for part in own_parts)
            require_memory(size, f"The rest of {self._path}", "Use a part of its rows.")
        if not sum(map(len, parts["rows"])):
            whose = f" of {', '.join(groups[1]):.200}" if groups else ""
            raise InputError(f"{self._path} has a header, but no row{whose}.")

        order = np.argsort(np.concatenate(parts["groups"]), kind="stable") if groups else slice(None)
        whole = {key: np.concatenate(parts.pop(key))[order] for key in list(parts)}
        return Readings(
            {key: whole[key] for key in columns},
            fields,
            [_filled_down(whole[index]) for index in label_columns],
            whole["groups"],
            whole["rows"],
        )

    def missing(self, readings: Readings) -> Array:
        """Return whether each row lacks a reading, and say how many do. Raises InputError if all do."""
        is_missing = np.zeros(len(readings.row_numbers), bool)
        counts: dict[str, int] = {}
        for key, values in readings.values.items():
            absent = np.equal(values, None)[:, np.newaxis] if values.dtype == object else ~np.isfinite(values)  # type: ignore[call-overload]
            is_missing |= absent.any(axis=1)
            counts |= dict(zip(readings.columns[key], absent.sum(axis=0).tolist(), strict=True))
        worst = max(counts, key=counts.__getitem__)
        if is_missing.all():
            raise InputError(
                f"No row of {self._path} has all its readings. The column {worst!r} has no number in "
                f"{counts[worst]:,} of {len(is_missing):,} rows."
            )
        if is_missing.any():
            logger.warning(
                f"Rows of {self._path} with a missing reading: {np.count_nonzero(is_missing):,}. The first "
                f"is row {readings.row_numbers[is_missing.argmax()]}, and the column {worst!r} lacks the "
                "most. Each is left out, and breaks the trajectory there."
            )
        return is_missing

    def _index(self, name: str) -> int:
        found = [index for index, key in enumerate(self._keys) if key == _key(name)]
        found = [index for index in found if self._header[index].strip() == name] or found
        if len(found) > 1:
            raise InputError(f"{self._path} has {len(found)} columns named {name!r}. Rename the others.")
        if not found:
            names = [cell.strip() for cell in self._header if cell.strip()]
            raise InputError(f"{self._path} has no column {name!r}.{suggest(name, names)}{self._advice}")
        return found[0]

    def _decimal(self, columns: Sequence[int]) -> str:
        """Return the decimal sign that the first rows have in these columns."""
        cells = [row[index].strip() for index in columns for row in self._first_rows if index < len(row)]
        if any(_DECIMAL_COMMA.fullmatch(cell) for cell in cells if "," in cell):
            return ","
        dotted, has_whole = [cell for cell in cells if "." in cell], any(map(str.isdigit, cells))
        if self._delimiter == ";" and dotted and has_whole and all(map(_THOUSANDS.fullmatch, dotted)):
            raise InputError(
                f"In {self._path}, the point of {dotted[0]} may separate thousands or decimals. Save it "
                "without separators of thousands, or with commas between the cells."
            )
        return "."

    def _chunks(self, decimal: str, texts: Sequence[int | None]) -> Iterator[Any]:
        """Yield the rows below the header that are not blank, as data frames indexed by their row numbers."""
        pandas, width = import_extra("pandas", "logs", "A CSV log"), len(self._header)
        with (
            self._reading(),
            pandas.read_csv(
                self._path,
                encoding="utf-8-sig",
                sep=self._delimiter,
                decimal=decimal,
                skiprows=self._titles + 1,
                names=range(
                    max([width, *map(len, self._first_rows)]) + 1
                ),  # Those past the header stay empty.
                keep_default_na=False,  # A row of "NaN" is not a blank row.
                na_values=[""],
                index_col=False,
                dtype=dict.fromkeys(texts, str),
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=max(_CELLS_A_CHUNK // width, 1),
                low_memory=False,
                compression=None,
            ) as chunks,
        ):
            for chunk in chunks:
                chunk.index += self._titles + 2
                if (row := chunk.iloc[:, width:].first_valid_index()) is not None:
                    raise InputError(
                        f"{self._path}, row {row}: there are more cells than the header's {width}."
                    )
                yield self._without_totals(chunk.dropna(how="all"))

    def _without_totals(self, chunk: Any) -> Any:
        """Leave out last rows that begin with a word such as Total, unless earlier rows have it too."""
        for _ in range(_MOST_TOTALS):
            word = chunk[0].iloc[-1] if len(chunk) else None
            if not (isinstance(word, str) and _TOTALS.fullmatch(word) and (chunk[0] == word).sum() == 1):
                break
            logger.warning(f"{self._path}, row {chunk.index[-1]}: this sums up other rows, and is left out.")
            chunk = chunk.iloc[:-1]
        return chunk

    def _numbers(self, chunk: Any, columns: Sequence[int], decimal: str) -> Array:
        numbers = np.empty((len(chunk), len(columns)), np.float32)
        for at, index in enumerate(columns):
            cells = chunk[index]
            with np.errstate(over="ignore"):
                numbers[:, at] = cells if cells.dtype.kind in "biuf" else self._among_text(cells, decimal)
        return numbers

    def _among_text(self, cells: Any, decimal: str) -> Any:
        """Return a column's numbers. A word, such as a logger's "Bad", is a missing reading."""
        pandas = import_extra("pandas", "logs", "A CSV log")
        text = cells.fillna("").astype(str).str.strip().str.lower().str.replace("−", "-").replace(_WORDS)
        plain = text.str.replace(".", "?").str.replace(",", ".") if decimal == "," else text
        numbers = pandas.to_numeric(plain, errors="coerce")
        unread = text[numbers.isna()]
        if len(unread := unread[unread.str.match(r"\W*\d")]):
            row = unread.index[0]
            raise InputError(
                f"{self._path}, row {row}: {self._header[cells.name].strip()!r} is {cells[row]!r:.40}. "
                f"Save it as a plain number like 1234{decimal}5, without units or separators of thousands."
            )
        return numbers

    def _lists(self, cells: Any) -> Array:
        lists = np.full(len(cells), None, object)
        for at, (row, text) in enumerate(cells.items()):
            try:
                lists[at] = json.loads(text) if isinstance(text, str) else None
            except ValueError:
                raise InputError(f"{self._path}, row {row}: {text!r:.40} is not a list in JSON.") from None
        return lists

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except UnicodeDecodeError:
            raise InputError(f'{self._path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except OSError as error:
            raise InputError(f"Cannot read {self._path}: {error.strerror}.") from None
        except (csv.Error, ValueError) as error:
            raise InputError(f"Cannot read {self._path} as CSV: {str(error).strip()}.") from None


def _key(name: str) -> str:
    """Return a column's name without the differences that a person does not see or mind."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removeprefix("'").split())


def _filled_down(labels: Array) -> Array:
    """Give each blank label the one above, as under a merged cell."""
    rows = np.where(labels != hash(""), np.arange(len(labels)), 0)
    return labels[np.maximum.accumulate(rows)]
