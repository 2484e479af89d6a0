"""Tests of enrolment from spreadsheets in common export formats, and from video."""

import zipfile
from datetime import date

import odfdo
import openpyxl
import pytest
from conftest import COLLINS, HOPPER, compose_frame

import edgeface
from edgeface import EdgefaceError
from edgeface.common.workbooks import read_workbook
from edgeface.demo import write_clip
from edgeface.gallery.spreadsheet import read_people
from edgeface.storage.validation import Terms


def parse_spreadsheet(directory, text, encoding="utf-8", defaults=None):
    """Write `text` and placeholder media to `directory`, and return the result of `read_people` with relative paths."""
    for name in ("a.jpg", "Zoë/1.jpg", "Zoë/1.mov", "Zoë/2.mp4"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    (directory / "people.csv").write_bytes(text.encode(encoding))
    files, terms, problems = read_people(directory / "people.csv", defaults or Terms())
    return [(person, str(file.relative_to(directory))) for person, file in files], terms, problems


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("person,file,case,expires\nAnn,a.jpg,MP 12,2027-06-30\nZoë,Zoë,,\n", "utf-8"),
        (
            "Missing\r\n\r\nPerson;File;Case;Expires;\r\nAnn ;a.jpg;MP  12;30.06.2027;\r\n;;;;\r\nZoë;.\\Zoë;;;\r\n",
            "cp1252",
        ),
        ('Name\tPhoto\tCase number\tExpiry date\nAnn\t"a.jpg"\tMP 12\t6/30/27 0:00\nZoë\tZoë/\n', "utf-16"),
        ("FILE,PERSON,EXPIRES,CASE\na.jpg,Ann,2027/06/30,MP 12\nZoë,Zoë\n", "utf-8-sig"),
    ],
)
def test_all_encodings_and_dialects_parse_to_same_people(tmp_path, text, encoding):
    files, terms, problems = parse_spreadsheet(tmp_path, text, encoding, Terms(reason="missing"))
    assert (files, problems) == ([("Ann", "a.jpg"), ("Zoë", "Zoë/1.jpg"), ("Zoë", "Zoë/2.mp4")], [])
    assert terms == {"Ann": Terms("missing", None, "2027-06-30T00:00:00Z", "MP 12")}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Ann,a.jpg,,03/04/2027", "line 3: the date 03/04/2027 could have its day or its month first"),
        ("Ann,a.jpg,,31/02/2027", "is not a date"),
        ("Ann,a.jpg,,soon", "expires takes a date"),
        ("Ann,a.jpg,1,\nAnn,a.jpg,2,", "line 4: an earlier row has the case '1'"),
        ("Ann,b.jpg,,", "b.jpg: no such file"),
        ("Ann,,,", "the file is missing"),
        (",a.jpg,,", "the person is missing"),
    ],
)
def test_invalid_row_is_reported_and_valid_rows_are_retained(tmp_path, rows, message):
    files, _, (problem,) = parse_spreadsheet(tmp_path, f"person,file,case,expires\nBob,a.jpg,,\n{rows}\n")
    assert (files, message in problem) == ([("Bob", "a.jpg")], True)


def test_unambiguous_date_determines_column_date_order(tmp_path):
    terms = parse_spreadsheet(tmp_path, "person,file,expires\nAnn,a.jpg,03/04/2027\nBob,a.jpg,13/04/2027\n")[1]
    assert terms["Ann"].expires == "2027-04-03T00:00:00Z"


@pytest.mark.parametrize(
    "header", ["Name,Photo,Date of expiry,Case-No", "Name*,Photo:,Valid until,Case #", "name,file,EXPIRY_DATE,Case No."]
)
def test_heading_variants_set_terms(tmp_path, header):
    terms = parse_spreadsheet(tmp_path, f"{header}\nAnn,a.jpg,2026-01-01,MP-1\n")[1]
    assert terms == {"Ann": Terms(expires="2026-01-01T00:00:00Z", case="MP-1")}


@pytest.mark.parametrize(
    ("header", "cells", "expected_name"),
    [
        ("Name,Surname", "Ann,Lee", "Ann Lee"),
        ("Last name,First name,Middle name", "Lee,Ann,May", "Ann May Lee"),
        ("Name,First name", "Lee,Ann", "Ann Lee"),
        ("Name,Surname", "Ann Lee,LEE", "Ann Lee"),
        ("Name,Surname", "Lee,Lee", "Lee Lee"),
        ("Name,Middle name,Surname", "Ann,May,Lee", "Ann May Lee"),
        ("Name,Middle name", "Ann Lee,May", "Ann Lee"),
        ("Name,First name,Last name", "Bob Lee,Robert,Lee", "Bob Lee"),
        ("Full name,Surname", "A. Lee,Lee", "A. Lee"),
    ],
)
def test_name_columns_are_joined(tmp_path, header, cells, expected_name):
    assert parse_spreadsheet(tmp_path, f"{header},Photo\n{cells},a.jpg\n")[0] == [(expected_name, "a.jpg")]


@pytest.mark.parametrize("header", ["Person,Surname", "Name,Date of birth", "Name,Nachname"])
def test_namesakes_that_differ_in_unused_identity_column_are_rejected(tmp_path, header):
    files, _, (problem,) = parse_spreadsheet(tmp_path, f"{header},Photo\nAnn,1,a.jpg\nAnn,2,a.jpg\n")
    assert (files, "name them apart" in problem) == ([], True)


def test_unused_columns_are_logged(tmp_path, caplog):
    parse_spreadsheet(tmp_path, "Name,Photo,Gender,,Last seen\nAnn,a.jpg,F,tall,01/02/2020\n")
    assert "not used: 'gender', 'column 4', 'last seen'" in caplog.text


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("Warrant expiry", "2020-01-01"),
        ("End_date", "1/1/20"),
        ("Gültig bis", "x"),
        ("Do", "30.06.2099"),
        ("", "2099-06-30"),
    ],
)
def test_unused_column_that_resembles_expiry_is_rejected(tmp_path, heading, cell):
    with pytest.raises(EdgefaceError, match="looks like an expiry"):
        parse_spreadsheet(tmp_path, f"Name,Photo,{heading}\nAnn,a.jpg,{cell}\n")


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1250") for name in ("Żółć Řeč", "Jiří Čech", "Ivan Perić", "Kovács Győző", "Ştefan Bălan")),
        *((name, "cp1252") for name in ("José Muñoz", "Niccolò Rossi", "Åsa Lindström")),
        *(
            ("Şükrü Çağlar", "cp1254"),
            ("Γιώργος Παπάς", "cp1253"),
            ("Jānis", "cp1257"),
            ("Eglė", "cp1257"),
            ("Иван", "cp1251"),
            ("García", "mac_roman"),
            ("山田太郎", "cp932"),
        ),
        *(("José Muñoz", "mac_roman"), ("Jürgen Weiß", "cp850"), ("Łukasz Dvořák", "cp852")),
    ],
)
def test_name_in_legacy_code_page_is_exact_or_file_is_rejected(tmp_path, name, encoding):
    try:
        outcome = parse_spreadsheet(tmp_path, f"Name;Photo\n{name};a.jpg\n", encoding)[0][0][0]
    except EdgefaceError as error:
        outcome = str(error)
    assert outcome == name or "CSV UTF-8" in outcome


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Expires,Passport expiry", "2098-01-01,2099-01-01"),
        ("Expires,Review", "2098-01-01,2099-01-01"),
        ("Court date", "2099-01-01"),
    ],
)
def test_unused_date_column_that_is_not_the_expiry_is_ignored(tmp_path, header, cells):
    assert parse_spreadsheet(tmp_path, f"Name,Photo,{header}\nAnn,a.jpg,{cells}\n")[0] == [("Ann", "a.jpg")]


def test_expiry_like_column_is_rejected_if_row_has_no_expiry(tmp_path):
    with pytest.raises(EdgefaceError, match="looks like an expiry"):
        parse_spreadsheet(tmp_path, "Name,Photo,Expires,Warrant expiry\nAnn,a.jpg,2099-01-01,\nBob,a.jpg,,2020-01-01\n")


@pytest.mark.parametrize(
    ("name", "reason", "encoding"),
    [("Ann", "vu à Sète", "cp1252"), ("José", "£500 reward", "cp1252"), ("Ann", "Пропала без вести", "cp1251")],
)
def test_ambiguous_characters_outside_names_only_cause_warning(tmp_path, caplog, name, reason, encoding):
    terms = parse_spreadsheet(tmp_path, f"Name;Photo;Reason\n{name};a.jpg;{reason}\n", encoding)[1]
    assert (terms, "could be misread" in caplog.text) == ({name: Terms(reason=reason)}, True)


@pytest.mark.parametrize(("name", "encoding"), [("José Muñoz", "cp1252"), ("Иван Петров", "cp1251")])
def test_existing_path_verifies_code_page_of_name(tmp_path, name, encoding):
    (tmp_path / f"{name}.jpg").touch()
    assert parse_spreadsheet(tmp_path, f"Name;Photo\n{name};{name}.jpg\n", encoding)[0] == [(name, f"{name}.jpg")]


def test_ambiguous_letter_in_other_cell_rejects_non_ascii_name(tmp_path):
    with pytest.raises(EdgefaceError, match="CSV UTF-8"):
        parse_spreadsheet(tmp_path, "Name;Photo;Reason\nPēteris;a.jpg;meklēšanā\n", "cp1257")


def write_workbook(path, sheets, merged_range=None):
    """Write `sheets`, a dict of rows by sheet name, as .xlsx or .ods beside a placeholder a.jpg. Return `path`."""
    (path.parent / "a.jpg").touch()
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for sheet_name, rows in sheets.items():
            sheet = workbook.create_sheet(sheet_name)
            for row in rows:
                sheet.append(row)
        if merged_range:
            sheet.merge_cells(merged_range)
    else:
        workbook = odfdo.Document("spreadsheet")
        for sheet_name, rows in sheets.items():
            workbook.body.append(table := odfdo.Table(sheet_name))
            table.set_values(rows)
            padding_row = odfdo.Row(repeated=1_000_000)  # LibreOffice writes such a row in a formatted sheet.
            padding_row.append_cell(odfdo.Cell(repeated=1024))
            table.append_row(padding_row)
        if merged_range:
            table.set_span(merged_range)
    workbook.save(path)
    return path


@pytest.fixture(params=["xlsx", "ods"])
def workbook_path(request, tmp_path):
    return tmp_path / f"people.{request.param}"


def test_workbook_text_numbers_and_dates_are_read(workbook_path):
    rows = [["Missing"], ["Name", "Photo", "Case", "Expires"], ["Żółć", "a.jpg", 12.0, date(2027, 4, 3)]]
    assert read_people(write_workbook(workbook_path, {"Notes": [["x"]], "People": rows}), Terms()) == (
        [("Żółć", workbook_path.parent / "a.jpg")],
        {"Żółć": Terms(expires="2027-04-03T00:00:00Z", case="12")},
        [],
    )


def test_merged_cell_applies_to_each_row(workbook_path):
    rows = [["Name", "Photo", "Expires"], ["Ann", "a.jpg", date(2027, 4, 3)], ["Bob", "a.jpg"]]
    terms = read_people(write_workbook(workbook_path, {"People": rows}, "C2:C3"), Terms())[1]
    assert terms["Bob"].expires == "2027-04-03T00:00:00Z"


def test_formula_error_in_expiry_rejects_row(workbook_path):
    rows = [["Name", "Photo", "Expires"], ["Ann", "a.jpg", "#REF!"]]
    files, _, (problem,) = read_people(write_workbook(workbook_path, {"People": rows}), Terms())
    assert (files, "line 2: expires takes a date" in problem) == ([], True)


def test_xlsx_formula_without_cached_result_is_rejected(tmp_path):
    rows = [["Name", "Photo", "Expires"], ["Ann", "a.jpg", "=DATE(2020,1,1)"]]
    with pytest.raises(EdgefaceError, match="People!C2 has no stored result"):
        read_people(write_workbook(tmp_path / "a.xlsx", {"People": rows}), Terms())


def test_xlsx_formula_with_empty_cached_result_is_empty(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {"People": [["Ann", '=""']]})
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as target:
        for member_name in source.namelist():  # Excel marks a formula's string result with t="str".
            target.writestr(member_name, source.read(member_name).replace(b'<c r="B1">', b'<c r="B1" t="str">'))
    assert read_workbook(tmp_path / "b.xlsx")["People"] == [["Ann", ""]]


def test_ods_formula_error_is_read_and_annotation_is_not(tmp_path):
    cells_xml = (
        '<table:table-cell office:value-type="string" office:string-value=""><text:p>#REF!</text:p></table:table-cell>'
        "<table:table-cell><office:annotation><text:p>note</text:p></office:annotation></table:table-cell>"
    )
    document = odfdo.Document("spreadsheet")
    document.body.append(table := odfdo.Table("People"))
    table.append_row(odfdo.Element.from_tag(f"<table:table-row>{cells_xml}</table:table-row>"))
    document.save(tmp_path / "a.ods")
    assert read_workbook(tmp_path / "a.ods")["People"] == [["#REF!", ""]]


def test_workbook_with_two_tables_is_rejected(workbook_path):
    rows = [["Name", "Photo"], ["Ann", "a.jpg"]]
    with pytest.raises(EdgefaceError, match="sheets 'Open' and 'Closed'"):
        read_people(write_workbook(workbook_path, {"Open": rows, "Closed": rows}), Terms())


def test_corrupt_workbook_is_rejected(workbook_path):
    workbook_path.write_bytes(b"Name,Photo")
    with pytest.raises(EdgefaceError, match="workbook is damaged"):
        read_people(workbook_path, Terms())


def test_video_with_multiple_people_or_no_face_is_rejected_with_reason(gallery, tmp_path):
    hopper_frame, collins_frame = compose_frame((HOPPER, 40, 50)), compose_frame((COLLINS, 40, 50))
    frames_by_error = {"several people are in view": [compose_frame((HOPPER, 40, 50), (COLLINS, 380, 50))] * 4}
    frames_by_error |= {
        "several people, as at": [hopper_frame] * 3 + [collins_frame] * 3,
        "no face": [compose_frame()] * 2,
    }
    for index, frames in enumerate(frames_by_error.values()):
        write_clip(tmp_path / f"{index}.mp4", frames, frame_rate=3)
    (tmp_path / "3.mp4").write_bytes(b"not a video")
    result = edgeface.enroll(tmp_path, gallery, name="Someone")
    assert result.added == 0
    assert [
        expected_error in problem
        for expected_error, problem in zip([*frames_by_error, "not a video"], result.problems[-4:], strict=True)
    ] == [True] * 4


def test_person_enrolled_from_real_video_is_matched_in_another_clip(shared_directory, gallery_factory):
    gallery, clip_directory = gallery_factory("sface"), shared_directory / "data/signers/clips"
    ground_truth = [line.split(",")[:2] for line in (clip_directory.parent / "truth.csv").read_text().splitlines()[1:]]
    enrollment_clip, probe_clip = [
        clip_directory.parent / clip for clip, person in ground_truth if person == ground_truth[0][1]
    ][:2]
    result = edgeface.enroll(enrollment_clip, gallery, name="Signer", case="7")
    assert (1 <= result.added <= 5, result.problems) == (True, [])
    assert edgeface.enroll(enrollment_clip, gallery, name="Signer").unchanged == result.added
    (candidate,) = {
        candidate
        for event in edgeface.replay(probe_clip, gallery).events
        if event.final
        for candidate in event.candidates
    }
    assert (candidate.person, candidate.case, candidate.person_id) == (
        "Signer",
        "7",
        edgeface.show_person("Signer", gallery).id,
    )
