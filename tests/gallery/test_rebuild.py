"""Tests of recomputing a gallery's templates from its stored face regions."""

from contextlib import closing

import pytest
from conftest import HOPPER, save_jpeg
from support.database import execute_sql
from support.galleries import identify_names, list_searchable_names, make_portrait

from edgeface import EdgefaceError
from edgeface.api import gallery as api
from edgeface.gallery.stored_photos import store_photos
from edgeface.storage.database import Gallery


def test_rebuild_and_import_switch_packs_without_original_photos(tmp_path, dlib_gallery, shared_directory):
    probe, models = save_jpeg(tmp_path / "probe.jpg", HOPPER[:, ::-1]), shared_directory / "models"
    api.import_people(dlib_gallery, tmp_path / "new.db", pack="arcface", models=models)
    with closing(Gallery(dlib_gallery)) as service_gallery:
        original_version = service_gallery.get_templates_version()
        original_pack = service_gallery.resolve_pack(None, None)
        assert api.rebuild_gallery(dlib_gallery, pack="sface", models=models).problems == []
        assert (
            service_gallery.get_templates_version() != original_version,
            service_gallery.resolve_pack(None, None).name,
        ) == (True, "sface")
        with pytest.raises(EdgefaceError, match="made with the sface pack"):
            store_photos(service_gallery, original_pack, [make_portrait("late", "late")])
    assert (
        identify_names(probe, dlib_gallery, models=models)
        == identify_names(probe, tmp_path / "new.db", models=models)
        == ["hopper"]
    )


def test_rebuild_repairs_corrupt_template_and_retains_unusable_photo(tmp_path, gallery):
    with closing(Gallery(gallery)) as store:
        store_photos(store, store.get_pack_record(), [make_portrait("no face", "x")])
    execute_sql(gallery, "UPDATE templates SET embedding = x'00'")
    with pytest.raises(EdgefaceError, match="templates are damaged"):
        list_searchable_names(gallery)
    (problem,) = api.rebuild_gallery(gallery).problems
    assert problem.startswith("no face, photo")
    assert identify_names(save_jpeg(tmp_path / "probe.jpg", HOPPER), gallery) == ["hopper"]
    assert len(api.list_people(gallery)) == 2
