"""Accuracy tests on real people, none of whom were used to fit the calibrations."""

import shutil
from itertools import islice

import av
import pytest
from conftest import get_final_events, run_cli
from support.packs import write_custom_pack

import edgeface
from edgeface.demo import write_clip
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import load_pack


@pytest.fixture(autouse=True)
def _models_environment(shared_directory, monkeypatch):
    monkeypatch.setenv("EDGEFACE_MODELS", str(shared_directory / "models"))


@pytest.fixture(params=["sface", "arcface"])
def signer_gallery(request, shared_directory, tmp_path):
    """The path of a gallery of the three enrolled people in the signers data set."""
    assert edgeface.enroll(shared_directory / "data/signers/gallery", tmp_path / "g.db", pack=request.param).people == 3
    return tmp_path / "g.db"


def test_enrolled_signers_match_and_strangers_on_same_camera_do_not(signer_gallery, shared_directory):
    metrics = edgeface.replay(
        shared_directory / "data/signers/clips", signer_gallery, truth=shared_directory / "data/signers/truth.csv"
    ).metrics.overall
    assert (metrics.rank_1.count, metrics.rank_1.of, metrics.fnir.count, metrics.fpir.count) == (12, 12, 0, 0)


def test_illumination_change_does_not_split_encounter(signer_gallery, shared_directory):
    events = get_final_events(edgeface.replay(shared_directory / "data/video/david.mpg", signer_gallery))
    assert len(events) == 1
    assert max(event.end - event.start for event in events) > 15
    assert not any(event.candidates for event in events)


def test_custom_embedder_can_be_calibrated_and_used_for_search(shared_directory, tmp_path):
    for person in sorted((shared_directory / "data/lfw/fit").iterdir())[:106]:
        (tmp_path / "faces").mkdir(exist_ok=True)
        shutil.copy(min(person.iterdir()), tmp_path / "faces" / f"{person.name}.jpg")
    result = edgeface.calibrate(
        tmp_path / "faces",
        tmp_path / "out",
        pack=write_custom_pack(tmp_path, detector=load_pack("sface").manifest.detector),
    )
    photo = min((shared_directory / "data/signers/gallery").glob("*/*"))
    edgeface.enroll(shared_directory / "data/signers/gallery", tmp_path / "g.db", pack=result.manifest)
    assert edgeface.identify(photo, tmp_path / "g.db", fpir=1).events[0].candidates[0].person == "signer-a"


@pytest.mark.parametrize("signer_gallery", ["sface"], indirect=True)
def test_calibration_on_local_clips_and_photos_is_compatible_with_existing_gallery(
    signer_gallery, shared_directory, tmp_path
):
    faces_directory = shutil.copytree(
        shared_directory / "data/yaleb/even", tmp_path / "faces", ignore=lambda _, names: sorted(names)[10:]
    )
    faces_directory.chmod(0o700)
    for clip in ("eat", "want"):
        shutil.copy(shared_directory / f"data/signers/clips/{clip}.mkv", faces_directory)
    pack = edgeface.enroll(shared_directory / "data/signers/gallery", signer_gallery).pack
    process = run_cli("calibrate", faces_directory, "--pack", pack, "--out", tmp_path / "out")
    assert "Measured 12 people" in process.stdout, process.stderr
    built_in_calibration, local_calibration = (
        load_calibration(load_pack(name)) for name in (pack, tmp_path / "out" / f"{pack}.toml")
    )
    assert all(
        local_z >= built_in_z
        for local_z, built_in_z in zip(local_calibration.tail, built_in_calibration.tail, strict=True)
    )
    assert local_calibration.tail != built_in_calibration.tail
    result = edgeface.replay(
        shared_directory / "data/signers/clips/milk.mkv", signer_gallery, pack=tmp_path / "out" / f"{pack}.toml"
    )
    assert get_final_events(result)[0].candidates[0].person == "signer-b"


def test_similar_people_in_concatenated_clips_are_not_fused(signer_gallery, shared_directory, tmp_path):
    person_by_clip = {
        "help": "signer-a",
        "eat": None,
        "milk": "signer-b",
        "want": None,
        "walk": "signer-c",
        "no": "signer-a",
    }
    frames = []
    for name in person_by_clip:
        with av.open(str(shared_directory / f"data/signers/clips/{name}.mkv")) as container:
            frames += [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), 36)]
    write_clip(tmp_path / "cut.mp4", frames)
    events = get_final_events(edgeface.replay(tmp_path / "cut.mp4", signer_gallery))
    # False detections, such as the skull printed on one shirt, are inconclusive.
    events = [event for event in events if event.decision != "inconclusive"]
    matches = {(event.frame // 36, event.candidates[0].person if event.candidates else None) for event in events}
    assert matches == set(enumerate(person_by_clip.values()))
    assert all(event.end - event.start < 1.5 for event in events)
