"""Galleries for tests that need no model: templates are synthetic embeddings, and images are random noise."""

import hashlib
import json
from contextlib import closing

import numpy as np
import pytest

import edgeface
from edgeface.common.arrays import normalize_vectors
from edgeface.gallery.admission import admit_photos
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.stored_photos import StoredPhoto, Template, store_photos
from edgeface.inference.packs import load_pack
from edgeface.media.images import encode_jpeg
from edgeface.storage.database import Gallery
from support.database import execute_sql

PACK = load_pack("sface")


CALIBRATION = load_calibration(PACK)


def create_rng(seed):
    """Return a random generator that is seeded with the string `seed`."""
    return np.random.default_rng(list(hashlib.sha256(seed.encode()).digest()))


def make_portrait(name, identity, photo_index=0):
    """Return a synthetic photo of `identity` that is labelled `name`. Photos of one identity match each other."""
    rng = create_rng(key := f"{name}/{identity}/{photo_index}")
    embedding = normalize_vectors(create_rng(identity).normal(size=128) + 0.5 * rng.normal(size=128)).astype("<f4")
    region = encode_jpeg(rng.integers(0, 255, (64, 64, 3), np.uint8))
    return StoredPhoto(name, hashlib.sha256(key.encode()).hexdigest(), region, [8, 8, 56, 56], Template(0.8, embedding))


def enroll_portraits(path, *portraits):
    """Store `portraits` in the gallery at `path` and screen them as an enrolment does. Return `path`."""
    with closing(Gallery(path, create_for=PACK)) as gallery:
        store_photos(gallery, PACK, portraits)
        admit_photos(gallery, PACK, CALIBRATION, {portrait.sha256 for portrait in portraits})
    return path


def list_searchable_names(path):
    """Return the person's name for each template that a search would use, sorted."""
    with closing(Gallery(path)) as gallery:
        return sorted(gallery.load_templates().person_names)


def insert_sighting(path, seq, *names):
    """Store a sighting with the candidates `names`, and return its image bytes."""
    candidates = [{"rank": rank, "person": name} for rank, name in enumerate(names, 1)]
    event, image = json.dumps({"decision": "candidate", "candidates": candidates}), create_rng(f"{seq}").bytes(5000)
    values_sql = "'live', ?, ?, '', ?, NULL, '', '', 0.001, NULL, ?"
    execute_sql(path, f"INSERT INTO sightings VALUES ({values_sql})", seq, seq, event, image)
    return image


def list_stored_sightings(path):
    """Return (decision, candidates' names, has an image) for each sighting, in order of `seq`."""
    rows = execute_sql(path, "SELECT event, picture IS NOT NULL FROM sightings ORDER BY seq")
    events = [(json.loads(event_json), has_image) for event_json, has_image in rows]
    return [
        (event["decision"], [candidate["person"] for candidate in event["candidates"]], bool(has_image))
        for event, has_image in events
    ]


def identify_names(photo, gallery, **options):
    """Return the names of all candidates that `edgeface.identify` gives for `photo`."""
    return [
        candidate.person
        for event in edgeface.identify(photo, gallery, **options).events
        for candidate in event.candidates
    ]


@pytest.fixture
def three_person_gallery(tmp_path):
    """The path of a gallery of Ann, Bob and Zoë, with two photos each."""
    return enroll_portraits(
        tmp_path / "g.db", *(make_portrait(name, name, index) for name in ("Ann", "Bob", "Zoë") for index in range(2))
    )
