"""Tests of the FPIR bound for faces in dense regions of the embedding space, on synthetic and real embeddings."""

import csv
import json
import shutil

import numpy as np
import pytest
from conftest import HOPPER, run_cli, save_jpeg
from scipy.stats import binomtest
from support.embeddings import (
    EMBEDDING_SIZE,
    build_synthetic_index,
    generate_identities,
    simulate_embedding,
    simulate_samples,
)

import edgeface
from edgeface.common.arrays import normalize_vectors
from edgeface.common.display_text import format_odds
from edgeface.evaluation.fitting.calibration_fit import fit_calibration, tighten_calibration
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import BUILT_IN_PACKS, get_built_in_directory, load_pack
from edgeface.recognition.calibration import fuse_embeddings

_CLUSTER_BASIS = generate_identities(np.random.default_rng(0), 25)


def make_clustered_identities(rng, identity_count):
    """Return identities with one common direction that vary mostly along 24 others, and so have more look-alikes."""
    return normalize_vectors(
        generate_identities(rng, identity_count)
        + 0.4 * _CLUSTER_BASIS[0]
        + normalize_vectors(rng.normal(size=(identity_count, 24))) @ _CLUSTER_BASIS[1:]
    )


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(1)
    return simulate_samples(rng, np.vstack([generate_identities(rng, 1700), make_clustered_identities(rng, 300)]))


@pytest.fixture(scope="module")
def calibration(cohort):
    return fit_calibration(cohort, "test")


def measure_false_alert_rate(calibration, watchlist, strangers, fpir):
    """Return the fraction of `strangers` whose top match in `watchlist` passes the threshold `fpir`."""
    rng = np.random.default_rng(2)
    index, quality = build_synthetic_index(rng, watchlist, calibration), np.array([0.8])
    probes = (
        fuse_embeddings(calibration.center_embeddings(simulate_embedding(rng, stranger, 0.8)[None], quality), quality)
        for stranger in strangers
    )
    return np.mean([index.search(probe)[0].fpir <= fpir for probe in probes])


@pytest.mark.parametrize(("clustered_count", "uniform_count"), [(10, 0), (200, 800), (500, 500), (1000, 0)])
def test_false_alert_rate_of_clustered_strangers_is_within_fpir(calibration, clustered_count, uniform_count):
    rng = np.random.default_rng(3)
    watchlist = np.vstack([make_clustered_identities(rng, clustered_count), generate_identities(rng, uniform_count)])
    false_alert_count = round(
        600 * measure_false_alert_rate(calibration, watchlist, make_clustered_identities(rng, 600), 0.05)
    )
    assert binomtest(false_alert_count, 600, 0.05, "greater").pvalue > 0.05


def test_calibration_fitted_without_cluster_exceeds_fpir(cohort):
    rng = np.random.default_rng(3)
    watchlist = np.vstack([make_clustered_identities(rng, 200), generate_identities(rng, 800)])
    assert (
        measure_false_alert_rate(
            fit_calibration(cohort[:1400], "test"), watchlist, make_clustered_identities(rng, 600), 0.05
        )
        > 0.1
    )


def test_inflation_applies_only_to_clustered_faces_and_tightening_preserves_it(calibration):
    rng = np.random.default_rng(4)
    uniform_inflation, clustered_inflation = (
        np.median(calibration.compute_inflation(generator(rng, 200)))
        for generator in (generate_identities, make_clustered_identities)
    )
    assert (uniform_inflation, clustered_inflation > 1.05) == (pytest.approx(1, abs=0.01), True)
    assert (
        tighten_calibration(calibration, simulate_samples(rng, generate_identities(rng, 20))).crowding
        == calibration.crowding
    )


def test_calibration_contains_no_individual_embedding(calibration, cohort):
    photo_embeddings = np.array([sample.embeddings[0] for sample in cohort if sample.camera_id is None])
    centroids = normalize_vectors(np.array(calibration.crowding.neighbourhoods))
    assert centroids.shape[1] == EMBEDDING_SIZE
    assert (centroids @ photo_embeddings.T).max() < 0.7


@pytest.mark.parametrize("name", BUILT_IN_PACKS)
def test_every_built_in_pack_has_crowding_model(name):
    built_in_calibration = load_calibration(load_pack(name))
    assert all(
        built_in_calibration.get_statistics(occlusion).crowding.slope > 0
        for occlusion in (None, *built_in_calibration.occlusions)
    )


def test_false_alert_rate_of_children_on_mixed_watchlist_is_within_fpir(shared_directory, tmp_path):
    with (shared_directory / "data/fairface/test.csv").open() as file:
        children = [row["person"] for row in csv.DictReader(file) if row["age"] == "3-9"]
    child_photos = [shared_directory / f"data/fairface/test/{person}.jpg" for person in children[:180]]
    adult_photos = [min(person.iterdir()) for person in sorted((shared_directory / "data/lfw/test").iterdir())[:60]]
    (directory := tmp_path / "people").mkdir()
    for index, photo in enumerate(child_photos[:60] + adult_photos):
        (directory / f"p{index:03}.jpg").symlink_to(photo)
    edgeface.enroll(directory, tmp_path / "g.db", models=shared_directory / "models")
    events = edgeface.identify(
        child_photos[60:], tmp_path / "g.db", fpir=0.05, models=shared_directory / "models"
    ).events
    # A watchlist of 120 uses the threshold for 1,000 people, so the expected rate is 0.12 times `fpir`.
    assert binomtest(sum(bool(event.candidates) for event in events), len(events), 0.05 * 0.12, "greater").pvalue > 0.01


def test_outdated_calibration_format_is_rejected_with_recalibration_command(dlib_gallery, tmp_path):
    for file in get_built_in_directory().glob("dlib.*"):
        shutil.copy(file, tmp_path)
    content = json.loads((path := tmp_path / "dlib.calibration.json").read_text())
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in ("format", "crowding")}))
    with pytest.raises(edgeface.EdgefaceError, match=r"older edgeface.*`edgeface calibrate FACES --pack dlib --out"):
        edgeface.identify(save_jpeg(tmp_path / "probe.jpg", HOPPER), dlib_gallery, pack=tmp_path / "dlib.toml")


@pytest.mark.parametrize(
    ("pack", "measured_fpir", "expected_text"), [("sface", 0.000632, "< 1 in 1,600"), ("dlib", 0.002, "< 1 in 500")]
)
def test_displayed_odds_are_clamped_to_measured_fpir(gallery_factory, tmp_path, pack, measured_fpir, expected_text):
    result = run_cli(
        "identify", save_jpeg(tmp_path / "probe.jpg", HOPPER), "--gallery", gallery_factory(pack), "--jsonl", "-"
    )
    event = json.loads(result.stdout)
    assert (event["candidates"][0]["fpir"] < 1e-6, event["measured_fpir"]) == (True, measured_fpir)
    assert expected_text in result.stderr
    assert [format_odds(rate, 0.001) for rate in (0.02, 0.001, 1e-9)] == ["1 in 50", "1 in 1,000", "< 1 in 1,000"]
