"""Parsing of tables with a header: CSV files as spreadsheet programs export them, and workbooks."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path

from edgeface.common.errors import EdgefaceError
from edgeface.common.text_files import read_text
from edgeface.common.workbooks import WORKBOOK_SUFFIXES, read_workbook

ColumnAliases = Mapping[re.Pattern[str], str]  # A pattern must match a lower-case heading without its punctuation.
RequiredColumns = Sequence[str | tuple[str, ...]]  # A tuple lists alternatives, of which one is required.

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50  # A title and notes may precede the header.


class LabelNormalizer:
    """Maps each label to its first spelling, so that "Night", "night " and "night." count as one label."""

    def __init__(self) -> None:
        self.canonical_labels: dict[str, str] = {}

    def __call__(self, label: str) -> str:
        label = " ".join(unicodedata.normalize("NFC", label).split())
        return self.canonical_labels.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)


def read_rows(
    path: Path, required_columns: RequiredColumns, aliases: ColumnAliases | None = None
) -> list[tuple[int, dict[str, str]]]:
    """Return (line number, stripped cells by lower-case column name) for each row after the header.

    The header is the first line that has all the `required_columns`. Empty rows and repeated headers are skipped.
    `aliases` maps heading patterns to column names, and applies only to columns that the header does not name.
    A column with data and no heading is named by its number.
    """
    aliases = aliases or {}
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raw_rows = _list_workbook_rows(path, required_columns, aliases)
    else:
        raw_rows = list(_iter_csv_rows(path, read_text(path), required_columns, aliases))
    if not raw_rows:
        column_names = [column if isinstance(column, str) else column[0] for column in required_columns]
        raise EdgefaceError(f"{path}: a header line must name the columns, among them {' and '.join(column_names)}")
    header_line_number, header = raw_rows[0][0], _normalize_column_names(raw_rows[0][1], aliases)
    if duplicates := sorted({name for name in header if name and header.count(name) > 1}):
        raise EdgefaceError(f"{path}, line {header_line_number}: more than one column is named {duplicates[0]!r}")
    rows = []
    for line_number, raw_cells in raw_rows[1:]:
        cells = [cell.strip() for cell in raw_cells] + [""] * (len(header) - len(raw_cells))
        if any(cells) and _normalize_column_names(cells, aliases) != header:
            named_cells = enumerate(zip_longest(header, cells, fillvalue=""), 1)
            rows.append(
                (
                    line_number,
                    {name or f"column {number}": cell for number, (name, cell) in named_cells if name or cell},
                )
            )
    return rows


def list_path_variants(path: str) -> list[str]:
    """Return the paths that `path` may refer to, allowing for Windows separators and another Unicode normal form."""
    posix_path = path.replace("\\", "/")
    return [posix_path, path, unicodedata.normalize("NFC", posix_path), unicodedata.normalize("NFD", posix_path)]


def _iter_csv_rows(
    path: Path, text: str, required_columns: RequiredColumns, aliases: ColumnAliases
) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for the header of `text` and each later row, or nothing if it has no header."""
    lines = io.StringIO(text, newline="")
    for header_line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        for delimiter in _DELIMITERS if len(line) < csv.field_size_limit() else "":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if _is_header(header, required_columns, aliases):
                yield header_line_number, header
                yield from _iter_csv_body(path, lines, delimiter, header_line_number, len(header))
                return


def _iter_csv_body(
    path: Path, lines: Iterable[str], delimiter: str, header_line_number: int, column_count: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for each row in `lines`, which follow the header."""
    # The reader is strict, because an unclosed quote would otherwise consume the following rows.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_line_number + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[column_count:]):
                raise csv.Error(f"more cells than the header has; put quotes around text with {delimiter!r} in it")
            yield line_number, cells
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise EdgefaceError(f"{path}, line {line_number}: {error}") from error


def _list_workbook_rows(
    path: Path, required_columns: RequiredColumns, aliases: ColumnAliases
) -> list[tuple[int, list[str]]]:
    """Return (row number, cells) for the header and each later row of the only sheet that has a header, if any."""
    rows_by_sheet = {}
    for sheet_name, rows in read_workbook(path).items():
        for row_index, cells in enumerate(rows[:_MAX_HEADER_LINE]):
            if _is_header(cells, required_columns, aliases):
                rows_by_sheet[sheet_name] = list(enumerate(rows[row_index:], row_index + 1))
                break
    if len(rows_by_sheet) > 1:
        sheet_names = " and ".join(map(repr, rows_by_sheet))
        raise EdgefaceError(f"{path}: the sheets {sheet_names} each have a header; save the one to read by itself")
    return next(iter(rows_by_sheet.values()), [])


def _is_header(cells: Sequence[str], required_columns: RequiredColumns, aliases: ColumnAliases) -> bool:
    names = set(_normalize_column_names(cells, aliases))
    return all(names.intersection([column] if isinstance(column, str) else column) for column in required_columns)


def _normalize_column_names(cells: Sequence[str], aliases: ColumnAliases) -> list[str]:
    """Return `cells` in lower case, with whitespace collapsed and `aliases` resolved."""
    names = [" ".join(cell.lstrip("\ufeff").lower().split()) for cell in cells]
    active_aliases = [(pattern, column) for pattern, column in aliases.items() if column not in names]
    return [
        next((column for pattern, column in active_aliases if pattern.fullmatch(strip_punctuation(name))), name)
        for name in names
    ]


def strip_punctuation(text: str) -> str:
    """Return the words of `text`, separated by single spaces."""
    return re.sub(r"[\W_]+", " ", text).strip()
