"""A synthetic gallery of two people, and helpers that inspect its review queue."""

from contextlib import closing

import pytest

from edgeface.review import entries
from edgeface.storage.database import Gallery
from support.console_clients import create_synthetic_gallery
from support.database import execute_sql

ANN, BOB = "Ann Example", "Bob Sample"


@pytest.fixture
def store(tmp_path):
    """An open gallery with Ann and Bob enrolled, and no sightings."""
    with closing(Gallery(create_synthetic_gallery(tmp_path / "g.db", [ANN, BOB]))) as gallery:
        yield gallery


def summarize_queue(store):
    """Return (person, state, image count) for every entry, in order of id."""
    entry_ids, _ = entries.select_entry_ids(store, entries.EntryFilter("all"), "")
    return [(entry.person, entry.state, entry.image_count) for entry in entries.load_entries(store, sorted(entry_ids))]


def count_stored_images(store):
    """Return the number of face crops stored with all sightings."""
    return execute_sql(store.path, "SELECT count(picture) + (SELECT count(*) FROM looks) FROM sightings")[0][0]


def backdate_entries(store, days):
    """Set the start of every entry's retention period to `days` days ago."""
    execute_sql(store.path, "UPDATE entries SET kept_since = strftime('%Y-%m-%dT%H:%M:%SZ', 'now', ?)", f"-{days} days")
