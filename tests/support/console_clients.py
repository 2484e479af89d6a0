"""A synthetic gallery, a console server for it, and operator clients that use HTTP or Chromium."""

import csv
import hashlib
import html
import io
import os
import re
import shutil
import threading
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx2
import numpy as np
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from edgeface.api import console as api
from edgeface.common.arrays import normalize_vectors
from edgeface.gallery.stored_photos import StoredPhoto, Template, store_photos
from edgeface.inference.packs import load_pack
from edgeface.media.images import encode_jpeg
from edgeface.recognition.events import Candidate, GalleryState
from edgeface.review import entries, reviews, sightings
from edgeface.storage.database import Gallery
from support.alerts import ALERT

PASSWORD = "correct horse battery"
PACK = load_pack("sface")


def generate_noise_jpeg(seed, size=112):
    """Return a square JPEG of random noise that is unique to `seed`."""
    rng = np.random.default_rng(list(hashlib.sha256(str(seed).encode()).digest()))
    return encode_jpeg(rng.integers(0, 255, (size, size, 3), np.uint8), 70)


def create_synthetic_gallery(path, names):
    """Create a gallery with one random template for each of `names`, and return `path`."""
    rng = np.random.default_rng(0)

    def make_portrait(name):
        template = Template(0.8, normalize_vectors(rng.normal(size=128)).astype("<f4"))
        sha256 = hashlib.sha256(name.encode()).hexdigest()
        return StoredPhoto(name, sha256, generate_noise_jpeg(name, 256), [64, 64, 192, 192], template, hold_cause=None)

    with closing(Gallery(path, create_for=PACK)) as gallery:
        store_photos(gallery, PACK, map(make_portrait, names))
    return path


def record_sighting(gallery, /, encounter_id, *names, crops=None, clip=None, **fields):
    """Store an event with candidates `names` as a run does, or a withdrawal if none. `fields` override the event's."""
    event = replace(
        ALERT,
        id=str(encounter_id),
        stream=gallery.live_stream,
        end=2,
        time=1,
        frame=30,
        box=(0, 0, 90, 90),
        decision="candidate" if names else "withdrawn",
        quality=0.7,
        looks=2,
        candidates=tuple(Candidate(rank, name, 0.6, 0.0002) for rank, name in enumerate(names, 1)),
        pack=PACK.name,
        gallery=GalleryState(len(names), gallery.get_revision()),
        measured_fpir=0.0001,
    )
    if crops is None:
        crops = [generate_noise_jpeg((encounter_id, crop_index)) for crop_index in range(2)] if names else []
    return sightings.record_sighting(gallery, replace(event, **fields), crops, clip, PACK, 0.001)


def add_photo(gallery, name, file_name, held=None, rival=None):
    """Store a synthetic photo of the person called `name`, and return its SHA-256."""
    sha256, template = (
        hashlib.sha256(file_name.encode()).hexdigest(),
        Template(0.8, normalize_vectors(np.ones(128)).astype("<f4")),
    )
    portrait = StoredPhoto(
        name,
        sha256,
        generate_noise_jpeg(file_name, 256),
        [64, 64, 192, 192],
        template,
        file_name,
        hold_cause=held,
        similar_person=rival,
    )
    store_photos(gallery, PACK, [portrait])
    return sha256


def submit_review(store, reviewer, verdict, entry_id=1, rank=1, note=""):
    """Submit a verdict directly to the database, on a separate connection whose operator is `reviewer`."""
    with closing(Gallery(store.path, operator=reviewer)) as gallery:
        return reviews.submit_review(
            gallery, entry_id, reviews.get_evidence_id(*entries.load_entries(gallery, [entry_id])), verdict, rank, note
        )


def create_http_client(url, **options):
    return httpx2.Client(base_url=url, trust_env=False, timeout=60, **options)


def log_in(http_client, name):
    """Log in as the operator `name`, and return the CSRF token that the client's forms must include."""
    assert http_client.post("/login", data={"name": name, "password": PASSWORD}).status_code == 303
    return re.search(r'name="token" value="([^"]+)"', http_client.get("/cameras").text)[1]


@contextmanager
def start_chromium():
    """Yield a headless Chromium driver that can reach only this machine's loopback address."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("headless", "disable-gpu", "disable-dev-shm-usage", "no-proxy-server", "window-size=1280,900"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if not os.getuid():  # Chromium's sandbox does not run as root.
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def log_in_with_browser(browser, url, name):
    """Open `url`, which may be any page that requires a login, and log in as the operator `name`."""
    browser.get(url)
    browser.find_element(By.NAME, "name").send_keys(name)
    browser.find_element(By.NAME, "password").send_keys(PASSWORD + "\n")
    is_ready_script = "return document.readyState == 'complete' && !!document.querySelector('.who')"
    WebDriverWait(browser, 60, 0.02).until(lambda _: browser.execute_script(is_ready_script))


@contextmanager
def start_console(gallery, port=0, **options):
    """Serve the console for `gallery` on a thread, and yield its URL."""
    stop_event, url_future = threading.Event(), Future()
    with ThreadPoolExecutor() as pool:
        server_future = pool.submit(
            api.serve_console, gallery, port=port, on_ready=url_future.set_result, stop=stop_event, **options
        )
        server_future.add_done_callback(
            lambda _: url_future.done() or url_future.set_exception(server_future.exception())
        )
        try:
            yield url_future.result()
        finally:
            stop_event.set()
        server_future.result()


def add_test_operators(gallery):
    """Add the administrator "ada" and the reviewer "ben", and return `gallery`."""
    for name, role in (("ada", "administrator"), ("ben", "reviewer")):
        api.add_operator(name, PASSWORD, gallery, role=role)
    return gallery


class OperatorClient:
    """An HTTP client that is logged in to the console as one operator."""

    def __init__(self, http_client, name):
        self.http_client, self.get, self._token = http_client, http_client.get, log_in(http_client, name)

    def post(self, path, files=None, headers=None, **fields):
        """Submit a form of `fields`, with the CSRF token."""
        return self.http_client.post(path, data={**fields, "token": self._token}, files=files, headers=headers)

    def get_hidden_fields(self, path):
        """Return the hidden fields of all forms on the page at `path`."""
        text = self.get(path, follow_redirects=True).text
        return {
            name: html.unescape(value) for name, value in re.findall(r'"hidden" name="(\w+)" value="([^"]*)"', text)
        }

    def get_notice(self, response):
        """Return the text of the visible notices in a form's `response`, following a redirect."""
        page = self.get(response.headers["location"]) if response.is_redirect else response
        return html.unescape(
            " ".join(re.findall(r'<p class="notice [^>]*role="\w+" (?!hidden)[^>]*>(.*?)</p>', page.text, re.S))
        )

    def submit_review(self, entry_id, verdict, note=""):
        """Load the entry's page and submit its review form."""
        evidence = re.search(r'name="evidence" value="([^"]+)"', self.get(f"/entries/{entry_id}").text)[1]
        return self.post(f"/entries/{entry_id}/review", evidence=evidence, verdict=verdict, note=note)

    def list_entry_ids(self, **filters):
        """Return the ids of the entries that the queue page lists."""
        return [int(entry_id) for entry_id in re.findall(r'<li data-key="(\d+)"', self.get("/", params=filters).text)]

    def export_queue_rows(self, query_string="show=all"):
        """Return the rows of the queue's CSV export, as dicts."""
        return list(csv.DictReader(io.StringIO(self.post(f"/queue.csv?{query_string}").content.decode("utf-8-sig"))))

    def download_evidence(self, entry_id):
        """Return the contents of the entry's evidence archive, keyed by file name."""
        with zipfile.ZipFile(io.BytesIO(self.post(f"/entries/{entry_id}/evidence.zip").content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
