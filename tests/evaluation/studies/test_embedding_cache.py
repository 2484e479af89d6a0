"""Tests of the embedding cache behind the studies' `--cache` option."""

import sqlite3
from contextlib import closing

import pytest
from conftest import COLLINS, HOPPER, save_jpeg
from support.packs import write_custom_pack

from edgeface import EdgefaceError
from edgeface.evaluation.studies.embedding_cache import CACHE_TTL_SECONDS, CachingEmbedder
from edgeface.inference.packs import load_pack
from edgeface.vision.embedder import Embedder


@pytest.fixture
def pack(tmp_path):
    return load_pack(write_custom_pack(tmp_path))


@pytest.fixture
def crops():
    return [HOPPER[:112, :112].copy(), COLLINS[:112, :112].copy()]


def test_cached_embeddings_equal_computed_embeddings(pack, crops, tmp_path):
    expected = Embedder(pack).embed(crops)[[1, 0, 1]]
    with closing(CachingEmbedder(pack, tmp_path / "cache")) as embedder:
        for cache_state in ("empty", "filled"):
            assert embedder.embed([crops[1], *crops]) == pytest.approx(expected, abs=1e-5), cache_state


def test_cache_is_owner_only(pack, tmp_path):
    CachingEmbedder(pack, path := tmp_path / "cache").close()
    assert path.stat().st_mode & 0o777 == 0o600


def test_expired_rows_are_erased_and_other_rows_are_reused(pack, crops, tmp_path):
    with closing(CachingEmbedder(pack, path := tmp_path / "cache")) as embedder:
        embedder.embed(crops[::-1])
    with closing(sqlite3.connect(path)) as db, db:
        (expired_vector,) = db.execute("SELECT vector FROM embeddings WHERE rowid = 1").fetchone()
        db.execute("UPDATE embeddings SET made = made - ? WHERE rowid = 1", [CACHE_TTL_SECONDS + 1])
        db.execute("UPDATE embeddings SET vector = zeroblob(length(vector)) WHERE rowid = 2")
    with closing(CachingEmbedder(pack, path)) as embedder:
        assert not embedder.embed(crops[:1]).any()  # A zero vector can only have come from the cache.
    assert expired_vector not in path.read_bytes()


def test_unrelated_file_is_rejected_and_unchanged(pack, gallery, tmp_path):
    for unrelated_path in (gallery, save_jpeg(tmp_path / "photo.jpg", HOPPER)):
        original_bytes = unrelated_path.read_bytes()
        with pytest.raises(EdgefaceError, match="not usable as a cache"):
            CachingEmbedder(pack, unrelated_path)
        assert unrelated_path.read_bytes() == original_bytes
