"""Reading the cells of .xlsx and .ods workbooks as text."""

import warnings
import zipfile
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from itertools import chain
from pathlib import Path

from edgeface.common.errors import EdgefaceError, describe_error

WORKBOOK_SUFFIXES = frozenset({".xlsx", ".ods"})
MAX_WORKBOOK_BYTES = 128 * 2**20  # The limit applies to the uncompressed XML.
MAX_SHEET_CELLS = 2_000_000

Sheet = list[list[str]]


def read_workbook(path: Path) -> dict[str, Sheet]:
    """Return the rows of each visible sheet by name. Each cell of a merged range has the range's value."""
    try:
        with zipfile.ZipFile(path) as archive:
            xml_bytes = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        if xml_bytes > MAX_WORKBOOK_BYTES:
            raise EdgefaceError(f"{path}: larger than the {MAX_WORKBOOK_BYTES >> 20} MiB that a workbook may unpack to")
        return dict(_iter_ods_sheets(path) if path.suffix.lower() == ".ods" else _iter_xlsx_sheets(path))
    except EdgefaceError:
        raise
    except OSError as error:
        raise EdgefaceError(f"{path}: {describe_error(error)}") from error
    except Exception as error:  # The libraries raise many exception types for a corrupt file.
        raise EdgefaceError(
            f"{path}: the workbook is damaged, has a password, or is in another format ({error})"
        ) from error


def _iter_xlsx_sheets(path: Path) -> Iterator[tuple[str, Sheet]]:
    import openpyxl

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of features that only a writer would lose.
        workbook, formula_workbook = (openpyxl.load_workbook(path, data_only=flag) for flag in (True, False))
    for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
        _check_cell_count(path, sheet.title, sheet.max_row * sheet.max_column)
        rows = [[_format_cell(value) for value in row] for row in sheet.iter_rows(values_only=True)]
        # A formula that a script wrote has no cached result. Read as empty, it would drop a term such as an expiry.
        for cell in chain.from_iterable(formula_workbook[sheet.title].iter_rows()):
            if cell.data_type == "f" and (result := sheet[cell.coordinate]).value is None and result.data_type == "n":
                raise EdgefaceError(
                    f"{path}: the formula in {sheet.title}!{cell.coordinate} has no stored result;"
                    " open the workbook in a spreadsheet program, and save it again"
                )
        for cell_range in sheet.merged_cells.ranges:
            _fill_merged_range(rows, *(coordinate - 1 for coordinate in cell_range.bounds))
        yield sheet.title, rows


def _iter_ods_sheets(path: Path) -> Iterator[tuple[str, Sheet]]:
    import odfdo

    document = odfdo.Document(path)
    for table_index, table in enumerate(document.body.tables):
        if not document.get_table_displayed(table_index):
            continue
        table.rstrip(aggressive=True)  # LibreOffice pads a formatted sheet to a million empty rows.
        _check_cell_count(path, str(table.name), table.height * table.width)
        rows, merged_ranges = [], []
        for top, row in enumerate(table.rows):
            # A cell with a formula error has an empty string as its value, and shows the error only as text.
            rows.append([cell.text_content if cell.value == "" else _format_cell(cell.value) for cell in row.cells])
            for left, cell in enumerate(row.cells):
                column_count, row_count = cell.span_area()
                merged_ranges.append((left, top, left + column_count - 1, top + row_count - 1))
        for merged_range in merged_ranges:
            _fill_merged_range(rows, *merged_range)
        yield str(table.name), rows


def _check_cell_count(path: Path, sheet_name: str, cell_count: int) -> None:
    if cell_count > MAX_SHEET_CELLS:
        raise EdgefaceError(
            f"{path}: sheet {sheet_name!r} spans {cell_count:,} cells, and the limit is {MAX_SHEET_CELLS:,};"
            " delete its unused rows and columns"
        )


def _fill_merged_range(rows: Sheet, left: int, top: int, right: int, bottom: int) -> None:
    """Copy the top-left cell to the rest of the range, whose bounds are inclusive and count from 0."""
    for row in rows[top : bottom + 1]:
        for column_index in range(left, min(right + 1, len(row))):
            row[column_index] = rows[top][left]


def _format_cell(value: object) -> str:
    """Return a date in ISO 8601 format, a whole number without decimals, and an empty cell as an empty string."""
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float | Decimal) and value == int(value):
        return str(int(value))
    return "" if value is None else str(value)
