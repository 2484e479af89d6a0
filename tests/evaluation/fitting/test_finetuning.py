"""Tests of fine-tuning an embedder, for the built-in packs and for a user's camera."""

from importlib.util import find_spec
from typing import get_args

import numpy as np
import pytest
from conftest import COLLINS, HOPPER, run_cli, save_jpeg, skip_or_fail
from support.packs import write_custom_pack

import edgeface
from edgeface.common.checksum import compute_sha256
from edgeface.common.options import Loss
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import Weights, load_pack
from edgeface.media.images import read_photo
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder


@pytest.fixture
def _pytorch():
    if not find_spec("torch"):
        skip_or_fail("PyTorch, the `finetune` extra")


def crop_portraits(pack):
    """Return the aligned face crops of Collins and Hopper."""
    cropper = FaceCropper(pack)
    return [cropper.crop_face(photo, cropper.finder.detect_in_photo(photo)[0]) for photo in (COLLINS, HOPPER)]


@pytest.mark.usefixtures("_pytorch")
@pytest.mark.parametrize(("name", "loss"), [("sface", "ridge"), *(("arcface", loss) for loss in get_args(Loss)[1:])])
def test_saved_tuning_reproduces_trained_network(shared_directory, tmp_path, name, loss):
    from edgeface.evaluation.fitting.training_loop import train_embedder
    from edgeface.evaluation.fitting.tunable_embedder import TunableEmbedder

    pack = load_pack(name, shared_directory / "models")
    clean_crops = crop_portraits(pack)
    degraded_crops = [np.ascontiguousarray(crop[::-1]) // 2 + crop // 2 for crop in clean_crops]
    network = TunableEmbedder(pack, 4, clean_crops * 2)
    (targets, initial_embeddings) = map(Embedder(pack).embed, (clean_crops, degraded_crops))
    assert np.vecdot(network(degraded_crops).detach().numpy(), initial_embeddings).min() > 0.995
    assert (
        len(list(train_embedder(network, lambda: (degraded_crops, np.arange(2)), targets, np.arange(2), loss, 8, 0.01)))
        == 8
    )

    network.save_tuning(path := tmp_path / "tuning.npz")
    tuned_embeddings = Embedder(pack.replace_tuning(Weights(file=str(path), sha256=compute_sha256(path)))).embed(
        degraded_crops
    )
    assert np.vecdot(network(degraded_crops).detach().numpy(), tuned_embeddings).min() > 0.995
    assert (np.vecdot(tuned_embeddings, targets) > np.vecdot(initial_embeddings, targets) + 0.03).all()


def write_camera_dataset(shared_directory, directory, degrade_image, person_count=24, photo_count=3):
    """Write `photo_count` LFW photos of each person, all but the first passed through `degrade_image`."""
    paths_by_person = [sorted(person.iterdir()) for person in sorted((shared_directory / "data/lfw/test").iterdir())]
    for person_index, paths in enumerate([paths for paths in paths_by_person if len(paths) > 2][:person_count]):
        for photo_index, image in enumerate(map(read_photo, paths[:photo_count])):
            save_jpeg(
                directory / str(person_index) / f"{photo_index}.jpg",
                (degrade_image(image) if photo_index else image)[50:200, 60:190],
            )
    return directory


@pytest.mark.usefixtures("_pytorch")
def test_finetuned_pack_is_owner_only_and_compatible_with_existing_gallery(shared_directory, tmp_path, monkeypatch):
    """The simulated camera adds a ghost image and permutes the colour channels."""
    monkeypatch.setenv("EDGEFACE_MODELS", str(shared_directory / "models"))
    dataset = write_camera_dataset(
        shared_directory,
        tmp_path / "faces",
        lambda image: (image // 2 + np.roll(image, 7, 0) // 2)[..., [2, 0, 1]].copy(),
    )
    edgeface.enroll(dataset / "0/0.jpg", tmp_path / "g.db", pack="arcface")
    result = run_cli("adapt", dataset, "--out", tmp_path / "pack", "--pack", "arcface", "--finetune", "--steps", 12)
    assert "of 10 people, held out" in result.stdout, result.stdout + result.stderr
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "pack").iterdir()] == [0o600] * 3

    adapted_event, base_event = (
        edgeface.identify(dataset / "0/1.jpg", tmp_path / "g.db", pack=pack, fpir=1).events[0]
        for pack in (tmp_path / "pack/arcface.toml", "arcface")
    )
    assert adapted_event.pack.startswith("arcface-adapted-")
    assert adapted_event.candidates[0].score != base_event.candidates[0].score
    adapted_calibration, base_calibration = (
        load_calibration(load_pack(pack)) for pack in (tmp_path / "pack/arcface.toml", "arcface")
    )
    assert (np.array(adapted_calibration.tail) >= base_calibration.tail).all()


@pytest.mark.usefixtures("_pytorch")
def test_finetuning_without_improvement_writes_no_pack(shared_directory, tmp_path):
    dataset = write_camera_dataset(
        shared_directory, tmp_path / "faces", lambda image: image, person_count=21, photo_count=2
    )
    result = edgeface.adapt(
        dataset, tmp_path / "pack", pack="arcface", finetune=True, steps=1, models=shared_directory / "models"
    )
    assert result.manifest is None
    assert not list((tmp_path / "pack").iterdir())


@pytest.mark.usefixtures("_pytorch")
def test_embedder_without_pointwise_convolution_is_rejected(tmp_path):
    from edgeface.evaluation.fitting.tunable_embedder import TunableEmbedder

    with pytest.raises(edgeface.EdgefaceError, match="no 1 x 1 convolution"):
        TunableEmbedder(load_pack(write_custom_pack(tmp_path)), 4, [np.zeros((112, 112, 3), np.uint8)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"finetune": True, "pack": "dlib"}, "not an ONNX model"),
        ({"steps": 10}, "only for --finetune"),
        ({"finetune": True, "steps": 0}, "1 or more"),
    ],
)
def test_invalid_adapt_options_are_rejected_before_reading_input(tmp_path, options, message):
    with pytest.raises(edgeface.EdgefaceError, match=message):
        edgeface.adapt(tmp_path, tmp_path / "out", **options)
