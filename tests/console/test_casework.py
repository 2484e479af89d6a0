"""Tests of the walk-through in docs/casework.md, from a spreadsheet to a report, and of its console features."""

import base64
import io
import re
import shlex
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import pytest
from conftest import COLLINS, HOPPER, compose_frame, require_program, run_cli, save_jpeg
from selenium.webdriver.common.by import By
from support.clip_encoding import encode_clip
from support.console_clients import (
    OperatorClient,
    add_test_operators,
    create_http_client,
    generate_noise_jpeg,
    log_in_with_browser,
    record_sighting,
    start_chromium,
    start_console,
    submit_review,
)
from support.console_fixtures import ANN, get_person_url
from support.console_fixtures import client_factory as client_factory
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.console_fixtures import store as store
from support.loopback_cameras import wait_until

import edgeface
from edgeface.media.clip_watcher import ClipWatcher

CASEWORK_DOC = (Path(__file__).parents[2] / "docs/casework.md").read_text()
EMPTY_FRAME, HOPPER_FRAME, TWO_FACE_FRAME = (
    cv2.resize(compose_frame(*heads, size=(480, 240)), (288, 144))
    for heads in ([], [(HOPPER, 10, 10)], [(HOPPER, 10, 10), (COLLINS, 250, 10)])
)


def write_tagged_clip(path, *shots, **tags):
    """Write a 25 fps clip of (frame, seconds) `shots`, with `tags` as its metadata."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return encode_clip(path, [frame for frame, seconds in shots for _ in range(round(25 * seconds))], tags=tags)


def run_documented_command(prefix):
    """Run the first command in docs/casework.md whose arguments start with `prefix`, and return its stdout."""
    result = run_cli(*shlex.split(re.search(rf"^edgeface ({prefix}.*)$", CASEWORK_DOC, re.M)[1]))
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_documented_workflow_from_csv_enrollment_to_report(shared_directory, tmp_path, monkeypatch):
    for program in ("chromium", "chromedriver"):
        require_program(program)
    monkeypatch.setenv("EDGEFACE_MODELS", str(shared_directory / "models"))
    monkeypatch.chdir(tmp_path)
    Path("people.csv").write_text(re.search(r"```csv\n(.*?)```", CASEWORK_DOC, re.S)[1])
    save_jpeg(Path("photos/hopper.jpg"), HOPPER)
    write_tagged_clip(Path("photos/collins.mp4"), (compose_frame((COLLINS, 10, 10), size=(256, 240)), 0.4))
    axon_tags = {"creation_time": "2026-03-08T18:14:20Z", "location": "+41.8781-087.6298/"}
    write_tagged_clip(
        Path("dock/Axon_Body_3_Video_2026-03-08_1314_X60A0000A.mp4"),
        (HOPPER_FRAME, 1),
        (EMPTY_FRAME, 4),
        (TWO_FACE_FRAME, 1),
        **axon_tags,
    )
    write_tagged_clip(Path("dock/VM780_0451_20260309091500.MP4"), (EMPTY_FRAME, 1), (HOPPER_FRAME, 1))
    write_tagged_clip(Path("dock/VM780_0451_20260309091502.MP4"), (HOPPER_FRAME, 1), (EMPTY_FRAME, 1))

    assert "Eileen Collins, Grace Hopper" in run_documented_command("enroll")
    rows = re.findall(
        r"^ *(\w+ \w+) +(MP-\S+) +(\S+ \S+ \w+) +(\S+) .* (\d) +0\.\d+ .*new *$", run_documented_command("replay"), re.M
    )
    assert [(*row[:2], row[2][:16], row[2][-3:], *row[3:]) for row in rows] == [
        ("Eileen Collins", "MP-2026-031", "2026-03-08 13:14", "CDT", "X60A0000A", "1"),
        ("Grace Hopper", "MP-2026-014", "2026-03-08 13:14", "CDT", "X60A0000A", "2"),
        ("Grace Hopper", "MP-2026-014", "2026-03-09 09:15", "CDT", "VM780_0451", "2"),
    ]
    second_result = edgeface.replay("dock", "gallery.db", person="Eileen Collins")
    assert (
        {candidate.person for event in second_result.events for candidate in event.candidates},
        second_result.new,
    ) == (
        {"Eileen Collins"},
        set(),
    )

    with (
        start_console(add_test_operators(Path("gallery.db")), time_zone="America/Chicago") as url,
        create_http_client(url) as web_client,
        start_chromium() as browser,
    ):
        ben = OperatorClient(web_client, "ben")
        assert [
            len(ben.list_entry_ids(**filters)) for filters in ({}, {"person": "mp 2026 014"}, {"since": "2026-03-09"})
        ] == [
            3,
            2,
            1,
        ]
        assert [row["local_time"][11:16] for row in ben.export_queue_rows()] == ["09:15", "13:14", "13:14", "13:14"]
        (entry_id,) = ben.list_entry_ids(person="hopper", source="x60a")
        # This verdict applies to the entry alone, not to the rest of its group.
        ben.post(f"/entries/{entry_id}/review", verdict="same:1", **ben.get_hidden_fields(f"/entries/{entry_id}"))
        log_in_with_browser(browser, f"{url}entries/{entry_id}", "ada")
        # The video autoplays only while it is in the viewport.
        browser.execute_script("document.querySelector('video').scrollIntoView()")
        wait_until(lambda: browser.execute_script("return document.querySelector('video').currentTime > 0"), 20)
        assert "41.87810, -87.62980" in browser.page_source
        browser.find_element(By.CSS_SELECTOR, ".choice").click()
        browser.find_element(By.ID, "record").click()
        wait_until(lambda: f"Recorded for entry {entry_id} and 1 more" in browser.page_source)
        assert sorted(row["state"] for row in ben.export_queue_rows()) == ["confirmed", "new", "new", "second"]
        assert {"report.html", f"excerpts/entry-{entry_id}.mp4"} <= set(ben.download_evidence(entry_id))

        assert "3 sightings" in run_documented_command("report")
        browser.get(Path("report/report.html").absolute().as_uri())
        browser.execute_script("document.querySelector('video').play()")
        wait_until(lambda: browser.execute_script("return document.querySelector('video').currentTime > 0"))
        report_text = browser.find_element(By.TAG_NAME, "body").text
        assert [log_entry["message"] for log_entry in browser.get_log("browser")] == []
    for expected_text in (
        "Grace Hopper",
        "MP-2026-014",
        "a lead, not an identification",
        "13:14:25 CDT",
        "VM780_0451",
        "41.878",
    ):
        assert expected_text in report_text
    assert not re.search("collins|MP-2026-031|ben|ada", report_text, re.I)
    excerpt_events = edgeface.replay("report", "gallery.db", fpir=0.05, thorough=True).events
    assert {candidate.person for event in excerpt_events for candidate in event.candidates} == {"Grace Hopper"}
    assert edgeface.audit_log("gallery.db", action="export", person="Grace Hopper")[-1].details["kind"] == "report"


def test_report_omits_other_names_notes_hidden_scores_and_rejected_crops(store, client_factory, tmp_path):
    edgeface.set_terms(ANN, store.path, case="<i>7</i>")
    for encounter_id, verdict in ((2, "different"), (3, "same")):
        record_sighting(store, encounter_id, ANN)
        for reviewer in ("ada", "ben"):
            submit_review(store, reviewer, verdict, encounter_id, note="unlike Bob")
    ben = client_factory("ben")
    with zipfile.ZipFile(
        io.BytesIO(
            ben.post("/report.zip", whole_case="yes", **ben.get_hidden_fields(get_person_url(store, ANN))).content
        )
    ) as archive:
        downloaded_html = archive.read("report.html").decode()
    saved_report = edgeface.report(tmp_path / "out", store.path, case="<i>7</i>")
    for html in (downloaded_html, saved_report.page.read_text()):
        has_crop = [encode_base64(generate_noise_jpeg((encounter_id, 0))) in html for encounter_id in (1, 2, 3)]
        markup = re.sub(r'"data:[^"]*"', "", html)
        assert (has_crop, "Bob" in markup, "<i>" in markup, markup.count("1 in 5,000")) == (
            [True, False, True],
            False,
            False,
            2,
        )
    assert saved_report.page.stat().st_mode & 0o777 == 0o600
    edgeface.report(tmp_path / "out", store.path, case="<i>7</i>")
    with pytest.raises(edgeface.EdgefaceError, match="for a different subject"):
        edgeface.report(tmp_path / "out", store.path, person="Bob")
    with pytest.raises(edgeface.EdgefaceError, match="did you mean"):
        edgeface.report(tmp_path / "other", store.path, case="<I>7</I>")


def encode_base64(jpeg):
    return base64.b64encode(jpeg).decode()


def test_date_filter_uses_session_time_zone_and_counts_untimed_entries(store, client_factory):
    record_sighting(store, 2, "Bob", utc="2026-03-09T03:00:00.000Z")
    ben, date_filter = client_factory("ben"), {"since": "2026-03-08", "until": "2026-03-08"}
    assert ben.list_entry_ids(**date_filter) == []
    assert "no time zone" in ben.get_notice(ben.post("/zone", zone="Mars"))
    ben.post("/zone", zone="America/Chicago")
    html = ben.get("/", params=date_filter).text
    assert (ben.list_entry_ids(**date_filter), "22:00:00 CDT" in html, "recording time is unknown: 1" in html) == (
        [2],
        True,
        True,
    )
    assert ben.list_entry_ids(since="0001-01-01", until="9999-12-31") == [2]


def test_administrator_searches_only_under_footage_roots_and_corrects_start_time(gallery, tmp_path):
    footage_root = write_tagged_clip(tmp_path / "dock/monday/unit 7/a.mp4", (HOPPER_FRAME, 1)).parents[2]
    (footage_root / "link").symlink_to(
        (outside_clip := write_tagged_clip(tmp_path / "private/b.mp4", (TWO_FACE_FRAME, 1))).parent
    )
    (footage_root / "monday/b.mp4").symlink_to(outside_clip)
    with start_console(add_test_operators(gallery), footage=footage_root) as url, create_http_client(url) as web_client:
        ada = OperatorClient(web_client, "ada")
        for directory, subdirectory in (
            (footage_root, "../private"),
            (footage_root, "link"),
            (footage_root, str(outside_clip.parent)),
            ("/", ""),
            (footage_root, "\0"),
        ):
            assert "not a directory under" in ada.get_notice(ada.post("/search", folder=directory, inside=subdirectory))
        ada.post("/search", folder=footage_root, inside="monday")
        wait_until(lambda: "1 clips were left out" in (html := ada.get("/search").text) and "Go to the queue" in html)
        assert "never happened" in ada.get_notice(
            ada.post("/entries/1/clip", start="2026-03-08T02:30", zone="America/Chicago")
        )
        ada.post("/entries/1/clip", start="2026-03-08T13:14", zone="America/Chicago")
        (row,) = ada.export_queue_rows()
        assert (row["camera"], row["utc"][:16], row["time_source"]) == ("unit 7", "2026-03-08T18:14", "Given by a user")
        full_response, range_response = (
            ada.get("/entries/1/excerpt.mp4", headers=headers) for headers in ({}, {"Range": "bytes=2-5"})
        )
        assert (range_response.status_code, range_response.content) == (206, full_response.content[2:6])
    assert [
        audit_record.actor
        for audit_record in edgeface.audit_log(gallery)
        if audit_record.action in ("search", "recording")
    ] == ["ada"] * 2


def test_watch_mode_searches_each_clip_once_after_it_is_fully_written(gallery, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeface.media.clip_watcher.MIN_UNCHANGED_SECONDS", 0)
    monkeypatch.setattr("edgeface.api.replay_job._POLL_INTERVAL_SECONDS", 0.05)
    (watch_directory := tmp_path / "dock").mkdir()
    clip_bytes = encode_clip(tmp_path / "a.mp4", [TWO_FACE_FRAME] * 25, movflags="faststart").read_bytes()
    batches, stop_event, poll, poll_results = [], threading.Event(), ClipWatcher.poll, []

    def record_poll(watcher):
        poll_results.append(result := poll(watcher))
        return result

    monkeypatch.setattr(ClipWatcher, "poll", record_poll)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(
            edgeface.replay, watch_directory, gallery, watch=True, on_batch=batches.append, stop=stop_event
        )
        try:
            (watch_directory / "a.mp4").write_bytes(clip_bytes[:-200])
            with (watch_directory / "b.ts").open("wb", buffering=0) as open_file:
                open_file.write(write_tagged_clip(tmp_path / "b.ts", (HOPPER_FRAME, 1)).read_bytes())
                write_tagged_clip(tmp_path / "c.mp4", (TWO_FACE_FRAME, 0.8)).rename(watch_directory / "c.mp4")
                wait_until(lambda: batches)
            wait_until(lambda: len(batches) == 2)
            edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery)
            (watch_directory / "a.mp4").write_bytes(clip_bytes)
            wait_until(lambda: len(batches) == 3)
            poll_count = len(poll_results)
            wait_until(lambda: len(poll_results) >= poll_count + 3)  # A repeated search would have finished by now.
        finally:
            stop_event.set()
    assert [(Path(clip.source).name, len(batch.new)) for batch in batches for clip in batch.clips] == [
        ("c.mp4", 1),
        ("b.ts", 1),
        ("a.mp4", 2),
    ]
    assert (future.result().problems, len({event.stream for event in future.result().events})) == ([], 1)
