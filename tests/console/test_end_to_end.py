"""End-to-end tests: confirming a live candidate in Chromium, and checking that no data about strangers is retained."""

import io
import os
import sqlite3
import subprocess
import tempfile
import zipfile
import zlib
from contextlib import closing, contextmanager

import numpy as np
import pytest
import zmq
from conftest import COLLINS, EDGEFACE_COMMAND, HOPPER, compose_frame, require_program, save_jpeg
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from support.console_clients import (
    OperatorClient,
    add_test_operators,
    create_http_client,
    log_in_with_browser,
    record_sighting,
    start_chromium,
    start_console,
)
from support.database import find_residual_images
from support.loopback_cameras import start_process, wait_until
from support.recording_worker import load_embeddings, record_embeddings
from support.service import start_service, write_portrait_clip

import edgeface
from edgeface.api import console as api
from edgeface.api.gallery import list_people, rename_person
from edgeface.common.arrays import normalize_vectors
from edgeface.demo import write_clip
from edgeface.media.images import encode_jpeg
from edgeface.storage.database import Gallery

NAME_WITH_HTML = "<img src=x onerror=alert(1)> Hopper"
PAGE_TEXT_SCRIPT = "return document.readyState == 'complete' ? document.body.innerText : ''"
BUNDLE_MEMBERS = ("looks", "enrolled", "evidence.json", "report.html", "excerpts", "README.txt", "SHA256SUMS")


@pytest.fixture
def sface_gallery(gallery_factory):
    """The path of a gallery that has operators and uses the fast `sface` pack."""
    return add_test_operators(gallery_factory("sface"))


@contextmanager
def run_console_process(gallery):
    """Run `edgeface console` in a subprocess and yield its URL. On exit, assert that it shuts down cleanly."""
    command = [*EDGEFACE_COMMAND, "console", "--gallery", gallery, "--port", 0]
    with start_process(command, stderr=subprocess.PIPE, text=True) as process:
        yield next(line for line in process.stderr if "http://" in line).split()[-1]
        process.terminate()
        assert ("Traceback" in process.communicate()[1], process.returncode) == (False, 0)


def test_two_reviewers_confirm_live_candidate_in_browser(sface_gallery, tmp_path):
    for program in ("chromium", "chromedriver"):
        require_program(program)
    gallery = sface_gallery
    rename_person("hopper", NAME_WITH_HTML, gallery)
    with start_chromium() as browser, run_console_process(gallery) as url:

        def wait_for_text(text):
            return wait_until(lambda: text in browser.execute_script(PAGE_TEXT_SCRIPT))

        def find_element(selector):
            return browser.find_element(By.CSS_SELECTOR, selector)

        def press_keys(*keys):
            ActionChains(browser).send_keys(*keys).perform()

        log_in_with_browser(browser, url, "ben")
        wait_for_text("Nothing is waiting")
        browser.execute_script("window.sameLoad = true")
        with start_service(write_portrait_clip(tmp_path / "door.mp4"), gallery) as event_collector:
            event_collector.wait_for_message(0, decision="candidate", final=True)
        wait_for_text(NAME_WITH_HTML)
        assert (browser.execute_script("return window.sameLoad"), browser.title) == (True, "(1) Queue · edgeface")

        press_keys("j", Keys.ENTER)
        wait_for_text("Your verdict")
        wait_until(lambda: browser.execute_script("return [...document.images].every(image => image.naturalWidth)"))
        press_keys("s", "n", "same brow")
        # The live update for a new entry must not disturb the note that is being typed.
        with closing(Gallery(gallery)) as store:
            record_sighting(store, "another", NAME_WITH_HTML)
        wait_until(lambda: browser.title.startswith("(2)"))
        press_keys(" and chin")
        ActionChains(browser).key_down(Keys.CONTROL).send_keys(Keys.ENTER).key_up(Keys.CONTROL).perform()
        wait_for_text("needs a second reviewer")
        press_keys("c", Keys.ENTER)
        wait_for_text("Nothing is waiting")
        find_element(".who button").click()
        wait_for_text("Log in")

        log_in_with_browser(browser, url + "entries/1", "ada")
        wait_for_text("Verdict hidden")
        assert "brow" not in browser.page_source
        find_element(".choice").click()
        find_element("#review button").click()
        wait_for_text("Two reviewers agree that this is the same person")
        browser.get(url + "entries/1")
        wait_for_text("same brow and chin")

        browser.get(url + "gallery")
        find_element("summary").click()
        find_element("[name=name]").send_keys("Collins")
        find_element("[name=photos]").send_keys(str(save_jpeg(tmp_path / "collins.jpg", COLLINS)))
        find_element("details button").click()
        wait_for_text("Photos added: 1")
        assert [person.name for person in list_people(gallery)] == [NAME_WITH_HTML, "Collins"]

        phone_metrics = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone_metrics)
        for relative_url in ("?show=all", "entries/2", "audit"):
            browser.get(url + relative_url)
            assert browser.execute_script("return document.documentElement.scrollWidth") <= 360, relative_url
        # The browser would log any resource from another host, any inline script and any failed request.
        assert [log_entry["message"] for log_entry in browser.get_log("browser")] == []
    assert api.verify_audit(gallery).problems == []


def test_stranger_crops_and_embeddings_are_never_stored_or_transmitted(
    sface_gallery, tmp_path, tmp_path_factory, monkeypatch
):
    gallery, zmq_frames, embeddings_directory = sface_gallery, [], tmp_path_factory.mktemp("embeddings")
    record_embeddings(monkeypatch, embeddings_directory)
    (scratch_directory := tmp_path / "scratch").mkdir()
    for variable in ("TMPDIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(scratch_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.chdir(scratch_directory)
    # The stranger appears beside the candidate, and then replaces the candidate on the same track.
    frames = [compose_frame((HOPPER, 10, 10), (COLLINS, 270, 10), size=(500, 240))] * 8 + [
        compose_frame((COLLINS, 10, 10), size=(500, 240))
    ] * 6
    write_clip(clip := tmp_path / "street.mp4", frames, frame_rate=10)
    photo, endpoint = save_jpeg(tmp_path / "stranger.png", COLLINS), f"ipc://{os.environ['XDG_RUNTIME_DIR']}/wire"

    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
        start_console(gallery, listen=endpoint) as url,
    ):
        subscriber.subscribe(b"")
        subscriber.connect(endpoint)
        decisions = [event.decision for event in edgeface.run(clip, gallery, publish=endpoint).events if event.final]
        with create_http_client(url) as web_client:
            ada = OperatorClient(web_client, "ada")
            cameras_html = ada.get("/cameras").text
            assert ("street.mp4" in cameras_html, "Shed frames" in cameras_html) == (True, True)
            decisions += [event.decision for event in edgeface.replay(clip, gallery).events if event.final]
            decisions += [event.decision for event in edgeface.identify(photo, gallery).events]
            edgeface.replay(clip, gallery, fpir=1)
            (entry_id,) = ada.list_entry_ids(show="all")
            responses = [ada.get(path) for path in ("/", f"/entries/{entry_id}", "/audit", "/retention", "/gallery")]
            responses += [ada.get(f"/entries/{entry_id}/looks/{index}") for index in range(5)]
            responses += [ada.post("/queue.csv"), ada.post(f"/entries/{entry_id}/evidence.zip")]
        while subscriber.poll(0):
            zmq_frames += subscriber.recv_multipart()
    assert (decisions.count("candidate"), decisions.count("unknown") >= 3, b"unknown" in zmq_frames) == (2, True, True)

    (scratch_directory / "sent").write_bytes(b"".join([*zmq_frames, *(response.content for response in responses)]))
    with zipfile.ZipFile(io.BytesIO(responses[-1].content)) as archive:
        archive.extractall(scratch_directory)
    with closing(sqlite3.connect(gallery)) as db:
        (enrolled_blobs,) = db.execute("SELECT embedding, disguised, region FROM templates JOIN photos ON id = photo")
        checkpoints = [checkpoint for (checkpoint,) in db.execute("SELECT events FROM finished_clips")]
        (scratch_directory / "checkpoints").write_bytes(b"".join(map(zlib.decompress, checkpoints)))
        template = np.frombuffer(enrolled_blobs[0], "<f4")
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        tables.remove("recordings")  # This table's blobs are file paths.
        blobs = [
            cell
            for table in tables
            for row in db.execute(f"SELECT * FROM {table}")
            for cell in row
            if isinstance(cell, bytes)
        ]
    samples = load_embeddings(embeddings_directory)
    stranger_samples = [
        (crop, embedding) for crop, embedding in samples if normalize_vectors(embedding) @ template < 0.5
    ]
    candidate_jpegs = [
        encode_jpeg(crop) for crop, embedding in samples if normalize_vectors(embedding) @ template >= 0.5
    ]
    # As a positive control, the byte search must find the candidate's crops.
    assert (len(stranger_samples) > 3, bool(find_residual_images(candidate_jpegs, tmp_path))) == (True, True)
    assert find_residual_images([encode_jpeg(crop) for crop, _ in stranger_samples], tmp_path) == []
    disk_bytes = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    for embedding in (
        variant
        for _, raw_embedding in stranger_samples
        for variant in (raw_embedding, normalize_vectors(raw_embedding))
    ):
        encodings = [embedding[:4].astype(dtype).tobytes() for dtype in ("<f2", "<f4", "<f8")] + [
            str(float(embedding[0]))[:9].encode()
        ]
        assert [encoding for encoding in encodings if encoding in disk_bytes] == []
    # To rule out other encodings, every blob must be zero padding, enrolment data, a candidate's crop or a checkpoint.
    assert [blob for blob in blobs if any(blob) and blob not in (*enrolled_blobs, *candidate_jpegs, *checkpoints)] == []
    assert {file.name for file in scratch_directory.iterdir()} == {"sent", "checkpoints", *BUNDLE_MEMBERS}
