"""Tests of the packs that `calibrate` and `adapt` write, and of how those commands report the result."""

import re
import shutil
import subprocess

import numpy as np
from conftest import EDGEFACE_COMMAND

import edgeface
from edgeface.common.arrays import normalize_vectors
from edgeface.evaluation.fitting.calibrate import write_pack
from edgeface.evaluation.fitting.calibration_fit import tighten_calibration
from edgeface.evaluation.fitting.labeled_samples import LabeledSample
from edgeface.evaluation.fitting.operating_point import describe_operating_points, measure_operating_point
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import load_pack


def run_fitting_command(command, faces_directory, output_directory, shared_directory):
    """Run `command` with a umask of 0, and return its exit status and the last line of stdout and stderr combined."""
    arguments = [
        *EDGEFACE_COMMAND,
        command,
        faces_directory,
        "--out",
        output_directory,
        "--models",
        shared_directory / "models",
    ]
    result = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, umask=0, check=False
    )
    return result.returncode, result.stdout.splitlines()[-1]


def test_pack_is_owner_only_and_reported_on_last_line_despite_unusable_file(shared_directory, tmp_path):
    faces_directory, output_directory = tmp_path / "faces", tmp_path / "out"
    faces_directory.mkdir()
    for person_directory in sorted((shared_directory / "data/lfw/fit").iterdir())[:12]:
        shutil.copy(min(person_directory.iterdir()), faces_directory)
    (faces_directory / "empty.jpg").touch()
    status, last_line = run_fitting_command("calibrate", faces_directory, output_directory, shared_directory)
    assert (status, last_line.endswith(f"Use the result with --pack {output_directory / 'sface.toml'}")) == (3, True)
    assert [path.stat().st_mode & 0o777 for path in (output_directory, *output_directory.iterdir())] == [
        0o700,
        0o600,
        0o600,
        0o600,
    ]


def test_calibrate_reports_operating_point_change_and_gives_pack_unique_name(shared_directory, tmp_path):
    for person_directory in sorted((shared_directory / "data/yaleb/even").iterdir())[:10]:
        shutil.copytree(
            person_directory, tmp_path / "faces" / person_directory.name, ignore=lambda _, names: sorted(names)[2:]
        )
    models_directory, photo = shared_directory / "models", min((tmp_path / "faces").glob("*/*"))
    result = edgeface.calibrate(tmp_path / "faces", tmp_path / "my packs", models=models_directory)
    assert 0.3 < result.before.score <= result.after.score < 0.9
    assert result.after.missed[1] == result.before.missed[1] == 10
    assert f"needs: {result.before.score:.2f} before, {result.after.score:.2f} after" in result.summary
    assert f"edgeface gallery use '{tmp_path}/my packs/sface.toml' --gallery" in result.summary
    edgeface.enroll(photo, tmp_path / "g.db", models=models_directory)
    (event,) = edgeface.identify(photo, tmp_path / "g.db", pack=result.manifest, models=models_directory).events
    assert re.fullmatch("sface-calibrated-[0-9a-f]{6}", event.pack)

    pack = load_pack(result.manifest, models_directory)
    second_manifest = write_pack(pack, load_calibration(pack).replace_fields(people=1), tmp_path, "calibrated")
    assert second_manifest == tmp_path / "sface.toml"
    assert re.fullmatch(f"(?!{event.pack})sface-calibrated-[0-9a-f]{{6}}", load_pack(second_manifest).name)


def test_similar_identities_raise_score_threshold_and_miss_count():
    rng, base_calibration = np.random.default_rng(0), load_calibration(load_pack("sface"))
    common_direction, samples = normalize_vectors(rng.normal(size=128)), []
    for person_index in range(60):
        identity = normalize_vectors(0.6 * common_direction + normalize_vectors(rng.normal(size=128)))
        for source in "ab":
            embedding = 10 * normalize_vectors(
                identity + rng.uniform(0.4, 0.9) * normalize_vectors(rng.normal(size=128))
            )
            samples.append(LabeledSample(str(person_index), None, embedding[None], np.array([0.8]), source_path=source))
    old_point, new_point = (
        measure_operating_point(calibration, samples)
        for calibration in (base_calibration, tighten_calibration(base_calibration, samples))
    )
    assert new_point.score > old_point.score
    assert new_point.missed[0] > old_point.missed[0]
    assert (
        f"clips: {old_point.missed[0]} of 60 before, {new_point.missed[0]} after"
        in describe_operating_points(old_point, new_point)[3]
    )


def test_calibration_cost_is_unknown_when_all_faces_are_masked():
    masked_samples = [
        LabeledSample(str(person_index), 0, np.ones((1, 128)), np.array([0.5]), "mouth") for person_index in range(12)
    ]
    point = measure_operating_point(load_calibration(load_pack("sface")), masked_samples)
    assert "unknown" in describe_operating_points(point, point)[0]


def test_failed_adapt_reports_that_no_pack_was_written(shared_directory, tmp_path):
    status, last_line = run_fitting_command(
        "adapt", shared_directory / "data/signers/gallery", tmp_path / "out", shared_directory
    )
    assert (status, last_line.endswith("no pack was written"), list(tmp_path.glob("out/*"))) == (1, True, [])
