"""Tests of parsing and validating ground-truth CSV files."""

import math
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeface import EdgefaceError
from edgeface.common.text_files import MAX_TEXT_BYTES, read_text
from edgeface.evaluation.scoring.ground_truth import Appearance, read_truth

ENROLLED_NAMES = ["Zoë Müller", "Ann Lee", "Łukasz Dvořák", "Иван Петров"]
VALID_CSV = "clip,person,start,end\nclips/día.mp4,Zoë Müller,1.5,3725\nclips/día.mp4,João,,\n"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with an empty clip for truth files to refer to."""
    directory = tmp_path_factory.mktemp("truth")
    (directory / "clips").mkdir()
    (directory / "clips" / "día.mp4").touch()
    return directory


def parse_truth_text(directory, text, encoding="utf-8"):
    """Write `text` to truth.csv in `encoding`, and return the parsed appearances."""
    (directory / "truth.csv").write_bytes(text.encode(encoding))
    return read_truth(directory / "truth.csv", ENROLLED_NAMES)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((VALID_CSV, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(
            (text, "utf-8")
            for text in (
                VALID_CSV.replace("\n", "\r\n"),
                VALID_CSV.replace("\n", "\r"),
                VALID_CSV.replace("\n", "\n,,,\n\n"),
                VALID_CSV.replace("\n", ",,\n"),
                VALID_CSV.replace(",", "\t"),
                VALID_CSV.replace(",", ";").replace("1.5", "1,5"),
                "sep=;\n" + VALID_CSV.replace(",", ";").replace("1.5", "1,500").replace("3725", "1:02:05,0"),
                'Patrol, "week 1\n\n' + VALID_CSV,
                VALID_CSV.replace("clip,person,start,end", ' Clip ,"PERSON", Start,End,notes'),
                VALID_CSV.replace("1.5,3725", "0:01.5,1:02:05"),
                VALID_CSV.replace("1.5,3725", "1.5 s,62:05"),
                VALID_CSV.replace("/", "\\"),
                unicodedata.normalize("NFD", VALID_CSV),
            )
        ),
    ],
)
def test_truth_file_accepts_common_encodings_delimiters_and_time_formats(directory, text, encoding):
    clip = (directory / "clips/día.mp4").resolve()
    expected = [Appearance(clip, "Zoë Müller", True, 1.5, 3725), Appearance(clip, "João", False, 0, math.inf)]
    assert parse_truth_text(directory, text, encoding) == expected


def test_condition_spellings_are_normalized(directory):
    spellings = ["Low light", "low  light", "LOW LIGHT.", "1.5 m", "15 m", ""]
    rows = parse_truth_text(
        directory, "clip,person,condition\n" + "".join(f"clips/día.mp4,x,{text}\n" for text in spellings)
    )
    assert [row.condition for row in rows] == ["Low light"] * 3 + spellings[3:]


@given(st.integers(0, 30), st.integers(0, 59), st.integers(0, 59), st.integers(0, 999), st.sampled_from(".,"))
def test_hours_minutes_seconds_format_is_parsed(directory, hours, minutes, seconds, milliseconds, decimal_separator):
    (row,) = parse_truth_text(
        directory,
        f"clip;person;end\nclips/día.mp4;x;{hours}:{minutes:02}:{seconds:02}{decimal_separator}{milliseconds:03}",
    )
    assert row.end == pytest.approx(hours * 3600 + minutes * 60 + seconds + milliseconds / 1000)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *(
            (f"{name},1,2", "not enrolled but 'Ann Lee' is")
            for name in ("ann lee", "Ann  Lee", "Ann\xa0Lee", "Ann_Lee")
        ),
        ("Zoe Muller,1,2", "not enrolled but 'Zoë Müller' is"),
        ("ZoÃ« MÃ¼ller,1,2", "save the file as UTF-8"),
        ("???? ??????,1,2", "save the file as UTF-8"),
        ('x,1,"1,234"', "could be 1.234 or 1234"),
        ("x,1,1:75", "not a time"),
        ("x,1,1:-5", "not a time"),
        ("x,-1,2", "not a stretch of time"),
        ('"x,1,2\nclips/día.mp4,y,1,2', "unexpected end of data"),
    ],
)
def test_invalid_or_ambiguous_row_is_rejected_with_line_number(directory, row, message):
    with pytest.raises(EdgefaceError, match=f"line 3: .*{message}"):
        parse_truth_text(directory, f"Title\nclip,person,start,end\nclips/día.mp4,{row}\n")


def test_enrolled_name_in_unsupported_code_page_is_rejected(directory):
    with pytest.raises(EdgefaceError, match="'Łukasz Dvořák' is; save the file as UTF-8"):
        parse_truth_text(directory, "clip,person\nclips/día.mp4,Łukasz Dvořák\n", "cp1250")


@pytest.mark.parametrize(
    ("header", "message"),
    [("clip,person,Start (s)", "'start .s.' but no 'start'"), ("clip,person,Person", "more than one column")],
)
def test_ambiguous_header_is_rejected(directory, header, message):
    with pytest.raises(EdgefaceError, match=message):
        parse_truth_text(directory, f"{header}\nclips/día.mp4,x,1\n")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_valid_utf8_is_always_decoded_as_utf8(directory, text):
    (directory / "any.txt").write_bytes(text.encode())
    assert read_text(directory / "any.txt") == text


@pytest.mark.parametrize(("size", "message"), [(100, "not a text file"), (MAX_TEXT_BYTES + 1, "larger than")])
def test_binary_or_oversized_file_is_rejected(directory, size, message):
    with (directory / "book.xlsx").open("wb") as file:
        file.write(b"PK\3\4")
        file.truncate(size)
    with pytest.raises(EdgefaceError, match=message):
        read_text(directory / "book.xlsx")


def write_truth_file(directory, text):
    (directory / "clips").mkdir()
    (directory / "clips" / "a.mp4").touch()
    (directory / "truth.csv").write_bytes(text.encode())
    return directory / "truth.csv"


def test_spreadsheet_export_is_parsed(tmp_path):
    path = write_truth_file(
        tmp_path, "\ufeffClip, Person ,START,end\r\n,,,\r\nclips\\a.mp4,Ann ,1:01.5,\r\nclips/a.mp4,x\r\n"
    )
    clip = (tmp_path / "clips/a.mp4").resolve()
    assert read_truth(path, ["Ann"]) == [Appearance(clip, "Ann", True, 61.5), Appearance(clip, "x", False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must name the columns"),
        ("clip,person\nclips/a.mp4,ann", "line 2: 'ann' is not enrolled but 'Ann' is"),
        ("clip,person\nb.mp4,Ann", "line 2: there is no clip"),
        ("clip,person\nclips/a.mp4,Lee, Ann", "line 2: more cells"),
        ("clip,person,start,end\nclips/a.mp4,Ann,5,2", "not a stretch of time"),
        ("clip,person,start,end\nclips/a.mp4,Ann,nan,2", "not a stretch of time"),
        ("clip,person,start,end\nclips/a.mp4,Ann,soon,2", "'soon' is not a time"),
    ],
)
def test_invalid_truth_file_is_rejected_with_cause(tmp_path, text, message):
    with pytest.raises(EdgefaceError, match=message):
        read_truth(write_truth_file(tmp_path, text), ["Ann"])
