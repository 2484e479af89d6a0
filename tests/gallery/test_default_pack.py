"""Tests of `gallery use`, which sets the pack that commands use when they are given no `--pack`."""

import shutil
from contextlib import closing

import pytest
import tomli_w
from conftest import COLLINS, HOPPER, run_cli, save_jpeg
from support.database import execute_sql

import edgeface
from edgeface import EdgefaceError
from edgeface.api.gallery import use_pack
from edgeface.storage.database import Gallery


@pytest.fixture
def original_pack(gallery):
    with closing(Gallery(gallery)) as store:
        return store.resolve_pack(None, None)


@pytest.fixture
def site_manifest(original_pack, tmp_path):
    """The manifest path of a copy of the gallery's pack, renamed to "site"."""
    directory = shutil.copytree(original_pack.directory, tmp_path / "site's pack")
    fields = original_pack.manifest.model_dump(exclude_unset=True) | {"name": "site"}
    (directory / "site.toml").write_text(tomli_w.dumps(fields))
    return directory / "site.toml"


def read_default_pack(gallery):
    return execute_sql(gallery, "SELECT pack, manifest FROM gallery")[0]


def test_default_pack_is_used_for_searches_and_persists_across_commands(
    gallery, original_pack, site_manifest, tmp_path, monkeypatch
):
    photo, export_path = save_jpeg(tmp_path / "probe.jpg", HOPPER), tmp_path / "export.db"
    edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), export_path, pack=original_pack.name)
    with monkeypatch.context() as patch:
        patch.chdir(site_manifest.parent)
        result = run_cli("gallery", "use", site_manifest.name, "--gallery", gallery)
    assert (result.returncode, "site pack" in result.stdout, "under way keeps its pack" in result.stdout) == (
        0,
        True,
        True,
    )
    (record,) = edgeface.audit_log(gallery, action="use-pack")
    assert record.details == {"pack": "site", "manifest": str(site_manifest), "was": original_pack.name}
    (event,) = edgeface.identify(photo, gallery).events
    assert (event.pack, event.gallery.revision, event.candidates[0].person) == ("site", 2, "hopper")

    assert edgeface.identify(photo, gallery, pack=original_pack.name).events[0].pack == original_pack.name
    assert edgeface.import_people(export_path, gallery).added == 1
    assert edgeface.enroll(save_jpeg(tmp_path / "hopper.jpg", HOPPER[:, ::-1]), gallery).added == 1
    assert edgeface.enroll(save_jpeg(tmp_path / "hopper.jpg", HOPPER[2:]), gallery, pack=original_pack.name).added == 1
    assert edgeface.rebuild_gallery(gallery).pack == "site"
    assert read_default_pack(gallery) == ("site", str(site_manifest))


def test_concurrent_rebuild_does_not_revert_default_pack(gallery, site_manifest):
    edgeface.rebuild_gallery(gallery, progress=lambda *_: use_pack(site_manifest, gallery))
    assert read_default_pack(gallery) == ("site", str(site_manifest))


def test_missing_manifest_fails_searches_until_default_pack_is_changed(gallery, original_pack, site_manifest, tmp_path):
    use_pack(site_manifest, gallery)
    site_manifest.unlink()
    with pytest.raises(EdgefaceError, match=r"site\.toml is gone.*gallery use"):
        edgeface.identify(save_jpeg(tmp_path / "probe.jpg", HOPPER), gallery)
    use_pack(original_pack.name, gallery)
    assert read_default_pack(gallery) == (original_pack.name, original_pack.name)


def test_invalid_pack_is_rejected_without_modifying_gallery(gallery, original_pack, site_manifest):
    original_bytes = gallery.read_bytes()
    (site_manifest.parent / original_pack.manifest.calibration).write_text("{")
    for pack, expected_error in (
        ("arcface", "gallery rebuild"),
        ("typo", "no such manifest"),
        (site_manifest, "usable calibration"),
    ):
        with pytest.raises(EdgefaceError, match=expected_error):
            use_pack(pack, gallery)
    assert gallery.read_bytes() == original_bytes
