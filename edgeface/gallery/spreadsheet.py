"""Parsing of the enrolment spreadsheet, which lists people with their files and terms."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from edgeface.common.csv_reader import list_path_variants, read_rows, strip_punctuation
from edgeface.common.errors import EdgefaceError, InputError, UsageError
from edgeface.common.text_files import SAVE_AS_UTF8_HINT, find_ambiguous_characters
from edgeface.common.workbooks import WORKBOOK_SUFFIXES
from edgeface.gallery.label_inference import list_media_files
from edgeface.gallery.stored_photos import get_specified_terms
from edgeface.storage.validation import Terms, fold_text, validate_name, validate_terms

# The .xls suffix is included so that the error can tell the user how to save the file.
SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv", ".txt", ".xls"}
_HEADER_PATTERNS = {
    "person": r"(full|person) ?name",
    "first name": r"(first|given|fore) ?names?( s)?",
    "middle name": r"middle ?names?( s)?",
    "name": r"names?",
    "surname": r"(sur|last|family) ?name",
    "file": r"(file|photo|picture|image|video)( ?name| ?path|s)?|path",
    "case": r"case ?(number|num|no|nr|id|name|ref|reference)?",
    "reason": r"reasons?",
    "source": r"sources?",
    "expires": r"(date of )?expir(y|es?|ation)( ?(date|on|at))?( utc)?|valid (until|to)",
}
_COLUMN_ALIASES = {re.compile(pattern): column for column, pattern in _HEADER_PATTERNS.items()}
_TERM_COLUMNS = ("reason", "source", "expires", "case")
# An unused column with such a heading may be an expiry, and ignoring it would search for someone who has expired.
_EXPIRY_HEADING = re.compile(
    r"expir|\bexp\b|\b(until|till|ends?|enddate|valid ?(to|thru|through)|validity|deadline)\b"
    r"|(remove|delete) (by|on|after)|ablauf|gultig|caduc|vencim|scaden|verval|echeance"
)
# A column with such a heading holds an appointment, so a future date in it does not suggest an expiry.
_APPOINTMENT_HEADING = re.compile(r"\b(court|hearing|trial|appointment|birthday)\b")
# Rows with one name that differ in an unused column with such a heading are of different people.
_IDENTITY_HEADING = re.compile(r"(sur|last|family|first|middle|vor|nach) ?name|prenom|apellido|birth|\bd ?o ?b\b")
_ISO_DATE = re.compile(r"20\d\d-(0\d|1[0-2])-[0-3]\d\b")
_LOCALE_DATE = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?: (\d\d?):(\d\d)(?::(\d\d))?)?")

log = logging.getLogger(__name__)


def read_people(path: Path, defaults: Terms) -> tuple[list[tuple[str, Path]], dict[str, Terms], list[str]]:
    """Return (person, file) for each photo and video, each person's terms, and a message for each rejected row.

    `defaults` fills empty cells. A person with invalid or conflicting terms is excluded entirely.
    """
    if path.suffix.lower() == ".xls":
        raise EdgefaceError(f"{path}: the .xls format is not supported; save it as .xlsx")
    rows = read_rows(path, (("person", "name", "surname", "first name"), "file"), _COLUMN_ALIASES)
    if not rows:
        raise EdgefaceError(f"{path}: there is no row under the header")
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        _check_code_page(path, rows)
    unused_columns = _check_unused_columns(path, [row for _, row in rows])
    identity_columns = [column for column in unused_columns if _IDENTITY_HEADING.search(_fold_words(column))]
    day_first = _infer_day_first([row.get("expires", "") for _, row in rows])
    files, problems, rejected_people = list[tuple[str, Path]](), list[str](), set[str]()
    fields_by_person: dict[str, dict[str, str]] = {}
    first_cells: dict[tuple[str, str], str] = {}  # The key is (person, column).
    for line_number, row in rows:
        person = _build_name(row)
        try:
            if not person:
                raise InputError("the person is missing")
            person = validate_name(person)
            expires = _to_iso_date(row.get("expires", ""), day_first)
            row_terms = validate_terms(
                *(text or None for text in (row.get("reason"), row.get("source"), expires, row.get("case")))
            )
            row_fields = get_specified_terms(row_terms)
            identity_cells = {column: fold_text(row[column]) for column in identity_columns if row[column]}
            for column, text in (row_fields | identity_cells).items():
                if (previous_text := first_cells.setdefault((person, column), text)) != text:
                    raise InputError(
                        f"an earlier row has the {column} {previous_text!r}; if they are two people, name them apart"
                    )
            if row_fields:
                fields_by_person.setdefault(person, {}).update(row_fields)
        except (InputError, UsageError) as error:
            rejected_people.add(person)
            suffix = f", so {person} is not enrolled" if person else ""
            problems.append(f"{path}, line {line_number}: {str(error).removeprefix('--')}{suffix}")
            continue
        row_files, row_problems = _resolve_file_cell(path.parent, row["file"])
        files += [(person, file) for file in row_files]
        problems += [f"{path}, line {line_number}: {problem}" for problem in row_problems]
    terms_by_person = {person: replace(defaults, **fields) for person, fields in fields_by_person.items()}
    return [(person, file) for person, file in files if person not in rejected_people], terms_by_person, problems


def _select_name_columns(columns: Collection[str]) -> list[str]:
    """Return those of `columns` that make up a person's name, in the order in which they are joined."""
    if "person" in columns:
        return ["person"]
    # Unless it complements exactly one of the first name and the surname, `name` is the full name.
    if "name" in columns and ("first name" in columns) == ("surname" in columns):
        return ["name"]
    first_column, last_column = (column if column in columns else "name" for column in ("first name", "surname"))
    return [column for column in (first_column, "middle name", last_column) if column in columns]


def _build_name(row: dict[str, str]) -> str:
    """Join the parts of the name in `row`, except any that the `name` cell already has."""
    name_words = set(_fold_words(row.get("name", "")).split())
    return " ".join(
        row[column]
        for column in _select_name_columns(row)
        if row[column] and (column in ("person", "name") or not set(_fold_words(row[column]).split()) < name_words)
    )


def _check_code_page(path: Path, rows: Sequence[tuple[int, dict[str, str]]]) -> None:
    """Raise EdgefaceError if a name in the text file `path` depends on the code page, and warn if a term does."""
    if not (ambiguous_characters := find_ambiguous_characters(path)):
        return
    # A character was decoded correctly if it is in the path of a file that exists.
    verified_characters = {
        character for _, row in rows if _resolve_file_cell(path.parent, row["file"])[0] for character in row["file"]
    }
    ambiguous_characters -= verified_characters
    # An ambiguous letter in any cell may indicate another code page, in which the other non-ASCII letters differ too.
    has_ambiguous_letter = any(map(str.isalpha, ambiguous_characters))
    for line_number, row in rows:
        name_characters = set(_build_name(row)) - verified_characters
        if name_characters & ambiguous_characters or (has_ambiguous_letter and not "".join(name_characters).isascii()):
            raise EdgefaceError(
                f"{path}, line {line_number}: the file is not Unicode, so the name could be misread;"
                f" {SAVE_AS_UTF8_HINT}"
            )
    for column in _TERM_COLUMNS:
        if cell := next((row[column] for _, row in rows if ambiguous_characters & set(row.get(column, ""))), None):
            message = "%s is not Unicode, so a %s such as %r could be misread; if it is, %s and enrol it again"
            log.warning(message, path, column, cell, SAVE_AS_UTF8_HINT)


def _check_unused_columns(path: Path, rows: Sequence[dict[str, str]]) -> list[str]:
    """Log and return the columns that enrolment ignores. Raise EdgefaceError if one may be a row's only expiry."""
    used_columns = {"file", *_TERM_COLUMNS, *_select_name_columns(rows[0])}
    unused_columns = list(dict.fromkeys(column for row in rows for column in row if column not in used_columns))
    for column in unused_columns:
        heading, cells = (
            _fold_words(column),
            [row[column] for row in rows if row.get(column) and not row.get("expires")],
        )
        should_check_dates = not any(row.get("expires") for row in rows) and not _APPOINTMENT_HEADING.search(heading)
        if cells and (_EXPIRY_HEADING.search(heading) or (should_check_dates and any(map(_is_future_date, cells)))):
            raise EdgefaceError(
                f"{path}: the column {column!r} looks like an expiry, so nothing was enrolled;"
                " if it is one, make it the only column named 'expires', and if not, delete it"
            )
    if unused_columns:
        log.warning("%s: these columns are not used: %s", path, ", ".join(map(repr, unused_columns)))
    return unused_columns


def _fold_words(text: str) -> str:
    """Return `text` in lower case without accents, with spaces in place of punctuation."""
    return strip_punctuation(fold_text(text))


def _is_future_date(cell: str) -> bool:
    """Return whether `cell` is a date after today with a four-digit year, in either order of day and month."""
    if match := _LOCALE_DATE.fullmatch(cell):
        iso_dates = [f"{match[4]}-{month:0>2}-{day:0>2}" for day, month in (match.group(1, 3), match.group(3, 1))]
    else:
        iso_dates = [cell.replace("/", "-")]
    return any(_ISO_DATE.match(text) and text[:10] > date.today().isoformat() for text in iso_dates)


def _resolve_file_cell(base_directory: Path, cell: str) -> tuple[list[Path], list[str]]:
    """Return the media files at the path in `cell`, relative to `base_directory`, and any error messages."""
    if not cell:
        return [], ["the file is missing"]
    paths = [base_directory / variant for variant in list_path_variants(cell)]
    try:
        return list_media_files(next((path for path in paths if path.exists()), paths[0]))
    except OSError as error:  # For example, the file name may be too long.
        return [], [f"{cell}: {error.strerror}"]


def _infer_day_first(cells: Collection[str]) -> bool | None:
    """Return whether the dates in `cells` put the day before the month, or None if they are ambiguous or conflict."""
    matches = [match for cell in cells if (match := _LOCALE_DATE.fullmatch(cell))]
    has_day_first = any(int(match[1]) > 12 or match[2] == "." for match in matches)
    has_month_first = any(int(match[3]) > 12 for match in matches)
    return None if has_day_first == has_month_first else has_day_first


def _to_iso_date(cell: str, day_first: bool | None) -> str:
    """Convert `cell` to ISO 8601 if a spreadsheet program has rewritten it in a locale's date format."""
    if not (match := _LOCALE_DATE.fullmatch(cell)):
        return cell.replace("/", "-")
    first_field, _, second_field, year, *time_fields = match.groups("0")
    if day_first is None and int(first_field) != int(second_field):
        raise InputError(f"the date {cell} could have its day or its month first; write it like 2027-06-30")
    day, month = (first_field, second_field) if day_first else (second_field, first_field)
    try:
        return "{}T{:0>2}:{:0>2}:{:0>2}".format(
            date(int(year) + 2000 * (len(year) == 2), int(month), int(day)), *time_fields
        )
    except ValueError:
        raise InputError(f"{cell} is not a date") from None
