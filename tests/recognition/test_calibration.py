"""Tests of calibration, the gallery index, fitting and adaptation, on synthetic embeddings with known identities."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support.embeddings import (
    build_synthetic_index,
    fit_synthetic_calibration,
    generate_identities,
    simulate_embedding,
    simulate_samples,
)

from edgeface.common.arrays import normalize_vectors
from edgeface.common.options import Loss
from edgeface.evaluation.fitting.adapt import adapt_calibration
from edgeface.evaluation.fitting.calibration_fit import fit_calibration, tighten_calibration
from edgeface.evaluation.fitting.labeled_samples import LabeledSample, build_sample_index
from edgeface.recognition.calibration import fuse_embeddings
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.templates import TemplateSet, quantize_to_int8


@pytest.fixture(scope="module")
def calibration():
    return fit_synthetic_calibration()


def test_small_gallery_does_not_lower_threshold(calibration):
    rng = np.random.default_rng(2)
    identities = generate_identities(rng, 1000)
    lookalike = fuse_embeddings(normalize_vectors(0.45 * identities[:1] + generate_identities(rng, 1)), np.array([0.8]))
    small_gallery_match, large_gallery_match = (
        build_synthetic_index(np.random.default_rng(3), identities[:size], calibration).search(lookalike)[0]
        for size in (1, 1000)
    )
    assert small_gallery_match.person == large_gallery_match.person
    assert large_gallery_match.fpir / 3 < small_gallery_match.fpir < 1


def test_gallery_of_similar_faces_raises_threshold(calibration):
    rng = np.random.default_rng(4)
    similar_identities = normalize_vectors(generate_identities(rng, 400) + 0.7 * generate_identities(rng, 1))
    index = build_synthetic_index(rng, similar_identities[:200], calibration)
    false_alert_count = sum(
        index.search(fuse_embeddings(stranger[None], np.array([0.8])))[0].fpir <= 0.01
        for stranger in similar_identities[200:]
    )
    assert false_alert_count <= 4


def test_local_footage_can_raise_calibration_tail_but_never_lower_it(calibration):
    rng = np.random.default_rng(5)
    clustered_calibration = tighten_calibration(
        calibration,
        simulate_samples(rng, normalize_vectors(generate_identities(rng, 40) + 0.6 * generate_identities(rng, 1))),
    )
    uniform_calibration = tighten_calibration(calibration, simulate_samples(rng, generate_identities(rng, 40)))
    assert (np.array(clustered_calibration.tail) > np.array(calibration.tail) + 1).all()
    assert (np.array(uniform_calibration.tail) >= calibration.tail).all()


@given(st.lists(st.integers(1, 3), min_size=1, max_size=20), st.sampled_from([1, 30]))
def test_index_ranking_matches_brute_force_search(calibration, photo_counts, repeat_count):
    rng = np.random.default_rng(12)
    names = np.array(
        [f"p{index:04}" for index, photo_count in enumerate(photo_counts * repeat_count) for _ in range(photo_count)]
    )
    embeddings, qualities = generate_identities(rng, len(names)), rng.uniform(0.2, 0.9, len(names))
    probe = fuse_embeddings(generate_identities(rng, 1), np.array([0.5]))
    centered_embeddings = calibration.center_embeddings(embeddings, qualities)
    references = {
        name: fuse_embeddings(centered_embeddings[names == name], qualities[names == name]) for name in np.unique(names)
    }
    z_scores = {
        name: calibration.standardize_scores(reference.vector @ probe.vector, 0.5, reference.quality)
        for name, reference in references.items()
    }
    ranking = GalleryIndex(TemplateSet(names.tolist(), qualities, embeddings, 1), calibration).search(probe)
    assert [candidate.person for candidate in ranking] == sorted(z_scores, key=z_scores.get, reverse=True)[:10]
    assert ranking[0].score == pytest.approx(references[ranking[0].person].vector @ probe.vector, abs=1e-4)


@pytest.mark.parametrize("photo_count", [1, 2])
def test_occluded_probe_uses_occluded_templates_and_falls_back_to_unoccluded(calibration, photo_count):
    rng = np.random.default_rng(17)
    occlusion_calibration = calibration.replace_fields(occlusions={"mouth": calibration})
    names = [f"p{person_index:04}" for person_index in range(300) for _ in range(photo_count)]
    embeddings, occluded_embeddings = (
        generate_identities(rng, len(names)),
        generate_identities(rng, 2 * len(names)).reshape(len(names), 2, -1),
    )
    quantized_embeddings = quantize_to_int8(occluded_embeddings)
    quantized_embeddings[-photo_count:] = 0
    index = GalleryIndex(
        TemplateSet(names, np.full(len(names), 0.8), embeddings, 1, quantized_embeddings), occlusion_calibration
    )
    occluded_match, fallback_match = (
        index.search(fuse_embeddings(vectors, np.full(photo_count, 0.6), ["mouth"]))[0]
        for vectors in (
            occluded_embeddings[:photo_count, 1],
            calibration.center_embeddings(embeddings[-photo_count:], np.full(photo_count, 0.8)),
        )
    )
    assert (occluded_match.person, fallback_match.person) == ("p0000", "p0299")
    assert min(occluded_match.score, fallback_match.score) > 0.999


def test_fpir_below_measured_range_gives_extrapolation_warning(calibration):
    rng = np.random.default_rng(13)
    small_index, large_index = (
        build_synthetic_index(rng, generate_identities(rng, size), calibration) for size in (3, 2000)
    )
    measured_fpir = small_index.get_measured_fpir()
    assert small_index.get_extrapolation_warning(measured_fpir) is None
    assert "extrapolated" in small_index.get_extrapolation_warning(measured_fpir / 2)
    assert "2,000 people" in large_index.get_extrapolation_warning(measured_fpir)


def test_grading_follows_embedding_norm_when_norm_predicts_recognition():
    rng, samples = np.random.default_rng(14), []
    for index, identity in enumerate(generate_identities(rng, 300)):
        samples.append(
            LabeledSample(
                str(index),
                None,
                10 * simulate_embedding(rng, identity, 0.8)[None],
                np.array([0.8]),
                source_path="photo",
            )
        )
        signal_levels = rng.uniform(-2, 0.9, 3)  # These determine the norms, and are independent of image quality.
        features = np.array(
            [
                (10 + 3 * level) * normalize_vectors(identity + (1 - level) * generate_identities(rng, 1)[0])
                for level in signal_levels
            ]
        )
        samples.append(LabeledSample(str(index), index % 4, features, rng.uniform(0.2, 0.8, 3), source_path="clip"))
    low_norm_quality, high_norm_quality, unusable_quality = fit_calibration(samples, "test").grade_qualities(
        np.array([0.7, 0.3, 0.1]), np.array([5, 12, 12])
    )
    assert low_norm_quality < 0.4 < 0.6 < high_norm_quality
    assert unusable_quality == 0.1


def simulate_camera_samples(rng, identities, distortion):
    """Return a photo and six tracks for each identity. `distortion` scales noise along camera-specific directions."""
    directions, samples = generate_identities(np.random.default_rng(0), 4), []
    for index, identity in enumerate(identities):
        samples.append(LabeledSample(str(index), None, simulate_embedding(rng, identity, 0.8)[None], np.array([0.8])))
        for _ in range(6):
            embedding = simulate_embedding(rng, identity, 0.5) + distortion * (
                2 * generate_identities(rng, 1)[0] + rng.normal(1, 1, 4) @ directions
            )
            samples.append(LabeledSample(str(index), 0, normalize_vectors(embedding)[None], np.array([0.5])))
    return samples


@pytest.mark.parametrize("loss", get_args(Loss))
def test_adaptation_improves_held_out_accuracy_within_fpir(calibration, loss):
    rng = np.random.default_rng(15)
    adapted_calibration, report = adapt_calibration(
        calibration, simulate_camera_samples(rng, generate_identities(rng, 30), 1), loss
    )
    assert report.after.missed < report.before.missed
    assert (np.array(adapted_calibration.tail) >= calibration.tail).all()

    held_out_samples = simulate_camera_samples(rng, generate_identities(rng, 200), 1)
    gallery = [sample for sample in held_out_samples[:700] if sample.camera_id is None]
    tracks = [sample for sample in held_out_samples if sample.camera_id == 0]

    def get_top_matches(calibration):
        index = build_sample_index(gallery, calibration)
        return [index.search(track.compute_fused_embedding(calibration))[0] for track in tracks]

    baseline_matches, adapted_matches = get_top_matches(calibration), get_top_matches(adapted_calibration)
    correct_counts = [
        sum(match.person == track.person for match, track in zip(matches, tracks, strict=True))
        for matches in (baseline_matches, adapted_matches)
    ]
    assert correct_counts[1] > 1.1 * correct_counts[0]
    assert binomtest(sum(match.fpir <= 0.05 for match in adapted_matches[600:]), 600, 0.05, "greater").pvalue > 0.05


def test_adaptation_is_rejected_without_camera_distortion(calibration):
    rng = np.random.default_rng(16)
    adapted_calibration, report = adapt_calibration(
        calibration, simulate_camera_samples(rng, generate_identities(rng, 30), 0), "ridge"
    )
    assert adapted_calibration is None
    assert report.after.separation < report.before.separation + 0.03
