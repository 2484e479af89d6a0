"""Tests of identity splitting, fusion and the FPIR budget, on synthetic embeddings with known identities."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support.embeddings import (
    EMBEDDING_SIZE,
    build_synthetic_index,
    fit_synthetic_calibration,
    generate_identities,
    simulate_embedding,
)

from edgeface.common.arrays import normalize_vectors
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.identity_splitter import IdentitySplitter
from edgeface.recognition.results import MatchCriteria
from edgeface.recognition.templates import TemplateSet
from edgeface.recognition.track_recognizer import FINAL_FPIR_BUDGET, TrackRecognizer, compute_early_fpir_budget
from edgeface.tracking.samples import FaceSample, Observation, TrackEnded
from edgeface.vision.quality import Quality


@pytest.fixture(scope="module")
def calibration():
    return fit_synthetic_calibration()


def make_sample(step, quality, embedding, after_discontinuity=False):
    """Return a sample of track 0 whose 0.2 s window starts at `step` * 0.3 s."""
    time, observation = step * 0.3, Observation(step, step * 0.3, (0, 0, 9, 9))
    return FaceSample(
        0, time, time + 0.2, 3, after_discontinuity, observation, Quality(quality, ()), None, features=embedding
    )


def recognize_track(index, fpir, samples):
    """Return every recognition for a track that consists of `samples` and then ends."""
    return list(TrackRecognizer(index, None, MatchCriteria(fpir)).process_updates([*samples, TrackEnded(0)]))


def test_early_and_final_fpir_budgets_sum_to_just_under_one():
    assert 0.999 < FINAL_FPIR_BUDGET + sum(map(compute_early_fpir_budget, range(100_000))) < 1


@pytest.mark.parametrize(
    ("gallery_size", "photo_count", "sample_count", "min_quality"),
    [(3, 1, 3, 0.5), (2000, 1, 12, 0.2), (1000, 4, 3, 0.7)],
)
def test_false_alert_rate_is_within_fpir(calibration, gallery_size, photo_count, sample_count, min_quality):
    rng = np.random.default_rng(1)
    index = build_synthetic_index(rng, generate_identities(rng, gallery_size), calibration, photo_count)
    strangers = generate_identities(rng, 3000 // sample_count)
    false_alert_count = 0
    for stranger in strangers:
        qualities = np.linspace(min_quality, min_quality + 0.15, sample_count)
        false_alert_count += bool(
            [
                recognition
                for recognition in recognize_track(
                    index,
                    0.05,
                    [
                        make_sample(step, quality, simulate_embedding(rng, stranger, quality))
                        for step, quality in enumerate(qualities)
                    ],
                )
                if recognition.candidates
            ]
        )
    assert binomtest(false_alert_count, len(strangers), 0.05, "greater").pvalue > 0.05


def test_candidate_gets_one_early_alert_and_one_final_decision(calibration):
    rng = np.random.default_rng(6)
    identities = generate_identities(rng, 50)
    recognitions = recognize_track(
        build_synthetic_index(rng, identities, calibration),
        0.001,
        [make_sample(step, 0.7, simulate_embedding(rng, identities[7], 0.7)) for step in range(9)],
    )
    assert [
        (recognition.final, recognition.fused_sample_count, [candidate.person for candidate in recognition.candidates])
        for recognition in recognitions
    ] == [
        (False, 1, ["p0007"]),
        (True, 3, ["p0007"]),  # Two samples make the decision conclusive, and the third is a recheck.
    ]


def test_early_candidate_refuted_by_better_samples_is_withdrawn(calibration):
    rng = np.random.default_rng(7)
    identities, (stranger,) = generate_identities(rng, 50), generate_identities(rng, 1)
    samples = [
        make_sample(0, 0.6, normalize_vectors(identities[0] + 0.8 * stranger)),
        *(make_sample(step, 0.85, stranger) for step in range(1, 6)),
    ]
    early, final = recognize_track(build_synthetic_index(rng, identities, calibration), 0.001, samples)
    assert (early.decision, final.decision, final.candidates, final.encounter_id) == (
        "candidate",
        "withdrawn",
        (),
        early.encounter_id,
    )


def test_unusable_sample_is_ranked_only_in_measuring_run(calibration):
    rng = np.random.default_rng(8)
    identities = generate_identities(rng, 50)
    index = build_synthetic_index(rng, identities, calibration)
    samples = [make_sample(0, 0.1, identities[3], after_discontinuity=True)]
    assert [(result.decision, result.ranking) for result in recognize_track(index, 0.05, samples)] == [
        ("inconclusive", ())
    ]
    assert [(len(result.candidates), result.candidates[0].person) for result in recognize_track(index, 1, samples)] == [
        (5, "p0003")
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(0.15, 0.9), st.booleans()), min_size=1, max_size=30))
def test_two_people_are_never_fused(calibration, sequence):
    rng, steps = np.random.default_rng(9), count()
    identities = generate_identities(rng, 3)
    splitter = IdentitySplitter(calibration)
    person_by_sample = {}
    encounters = []
    for person_index, quality, after_discontinuity in sequence:
        sample = make_sample(
            next(steps), quality, simulate_embedding(rng, identities[person_index], quality), after_discontinuity
        )
        person_by_sample[sample] = person_index
        encounters += splitter.add_sample(sample, calibration.center_embeddings(sample.features, np.array(quality)))[1]
    encounters += splitter.finish()
    assert encounters
    assert all(
        len({person_by_sample[sample] for sample, _ in encounter.fused_samples}) == 1 for encounter in encounters
    )


def test_encounter_resumes_after_interruption_by_another_person(calibration):
    rng = np.random.default_rng(10)
    identities = generate_identities(rng, 50)
    samples = [
        make_sample(step, 0.8, simulate_embedding(rng, identities[person_index], 0.8), True)
        for step, person_index in enumerate([1, 1, 2, 2, 1, 1])
    ]
    recognitions = [
        result
        for result in recognize_track(build_synthetic_index(rng, identities, calibration), 0.001, samples)
        if result.final
    ]
    assert sorted((result.candidates[0].person, result.fused_sample_count) for result in recognitions) == [
        ("p0001", 4),
        ("p0002", 2),
    ]


@pytest.fixture
def track_runner(calibration):
    """A function that returns (person or decision, start, end) for each final decision on a track.

    The track is a sequence of (person index, quality). Person indices from 50 up are not enrolled.
    """
    identities = generate_identities(np.random.default_rng(18), 60)
    index = build_synthetic_index(np.random.default_rng(19), identities[:50], calibration)

    def run_track(sequence, discontinuities=(), reasons=()):
        rng, samples = np.random.default_rng(20), []
        for step, (person_index, quality) in enumerate(sequence):
            sample = make_sample(
                step,
                quality,
                simulate_embedding(rng, identities[person_index], quality),
                after_discontinuity=not step or step in discontinuities,
            )
            samples.append(replace(sample, quality=Quality(quality, reasons if quality < 0.5 else ())))
        recognitions = sorted(
            (result for result in recognize_track(index, 0.001, samples) if result.final),
            key=lambda result: result.start,
        )
        return [
            (result.candidates[0].person if result.candidates else result.decision, result.start, round(result.end, 1))
            for result in recognitions
        ]

    return run_track


def test_candidate_time_range_spans_only_embedded_samples(track_runner):
    assert track_runner([(2, 0.1)] * 2 + [(1, 0.8)] * 2 + [(2, 0.1)] * 4) == [("p0001", 0.6, 0.9)]


def test_last_sample_of_settled_track_is_verified(track_runner):
    assert track_runner([(1, 0.8)] * 5) == [("p0001", 0, 1.2)]
    assert track_runner([(1, 0.8)] * 4 + [(2, 0.8)]) == [("p0001", 0, 0.3), ("p0002", 1.2, 1.2)]
    assert track_runner([(1, 0.8)] * 7 + [(2, 0.8)]) == [("p0001", 0, 1.8), ("p0002", 2.1, 2.1)]
    assert track_runner([(1, 0.8)] * 5 + [(2, 0.8)], discontinuities=[5]) == [("p0001", 0, 1.2), ("p0002", 1.5, 1.5)]


def test_unusable_samples_after_discontinuity_get_event_unless_yawed_or_brief(track_runner):
    sequence, first_event = [(1, 0.8)] * 2 + [(2, 0.1)] * 4, ("p0001", 0, 0.3)
    assert track_runner(sequence, discontinuities=[2]) == [first_event, ("inconclusive", 0.6, 1.7)]
    assert (
        track_runner(sequence, discontinuities=[2], reasons=("turned",))
        == track_runner(sequence[:3], discontinuities=[2])
        == [first_event]
    )


def test_return_after_resume_timeout_starts_new_encounter(track_runner):
    events = track_runner([(1, 0.8)] * 2 + [(2, 0.1)] * 14 + [(1, 0.8)], discontinuities=[2])
    assert [name for name, _, _ in events] == ["p0001", "inconclusive", "p0001"]


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(0.05, 0.9), st.booleans()), min_size=1, max_size=30))
def test_candidate_range_starts_and_ends_on_candidate_and_each_encounter_has_one_final_decision(calibration, sequence):
    rng = np.random.default_rng(21)
    identities = generate_identities(rng, 3)
    samples = [
        make_sample(step, quality, simulate_embedding(rng, identities[person_index], quality), after_discontinuity)
        for step, (person_index, quality, after_discontinuity) in enumerate(sequence)
    ]
    recognitions = recognize_track(build_synthetic_index(rng, identities, calibration), 0.001, samples)
    for recognition in (recognition for recognition in recognitions if recognition.candidates):
        boundary_people = {sequence[round(time / 0.3)][0] for time in (recognition.start, recognition.end)}
        assert boundary_people == {int(recognition.candidates[0].person[1:])}
    assert sorted(result.encounter_id for result in recognitions if result.final) == sorted(
        {result.encounter_id for result in recognitions}
    )


@pytest.mark.parametrize(("mix_weight", "quality", "fused_count"), [(0.35, 0.5, 1), (0.8, 0.2, 2)])
def test_unverified_lower_quality_sample_does_not_extend_candidate_range(calibration, mix_weight, quality, fused_count):
    rng = np.random.default_rng(22)
    identities, (stranger,) = generate_identities(rng, 50), generate_identities(rng, 1)
    similar_embedding = simulate_embedding(rng, normalize_vectors(stranger + mix_weight * identities[1]), quality)
    samples = [
        make_sample(0, 0.8, simulate_embedding(rng, identities[1], 0.8)),
        make_sample(1, quality, similar_embedding),
    ]
    _, final = recognize_track(build_synthetic_index(rng, identities, calibration), 0.001, samples)
    assert (final.candidates[0].person, final.end, final.fused_sample_count) == ("p0001", 0, fused_count)


@pytest.mark.parametrize(
    ("person_index", "step", "expected_ids"), [(0, 3, ["0.1"]), (1, 3, ["0.1", "1.1"]), (0, 14, ["0.1", "1.1"])]
)
def test_new_track_reclaims_only_recently_lost_encounter_of_same_person(calibration, person_index, step, expected_ids):
    rng = np.random.default_rng(23)
    identities = generate_identities(rng, 2)
    old_splitter = IdentitySplitter(calibration)
    new_splitter = IdentitySplitter(calibration)
    old_sample, new_sample = make_sample(0, 0.8, None, True), replace(make_sample(step, 0.8, None, True), track_id=1)
    old_splitter.add_sample(
        old_sample, calibration.center_embeddings(simulate_embedding(rng, identities[0], 0.8), np.array(0.8))
    )
    new_splitter.reclaim_encounter(
        new_sample,
        vector := calibration.center_embeddings(simulate_embedding(rng, identities[person_index], 0.8), np.array(0.8)),
        [old_splitter],
    )
    new_splitter.add_sample(new_sample, vector)
    assert old_splitter.is_in_latest_encounter(old_sample) == (len(expected_ids) == 2)
    assert [encounter.encounter_id for encounter in old_splitter.finish() + new_splitter.finish()] == expected_ids


def test_new_track_does_not_reclaim_encounter_still_in_view(calibration):
    rng = np.random.default_rng(24)
    old_splitter = IdentitySplitter(calibration)
    new_splitter = IdentitySplitter(calibration)
    vector = calibration.center_embeddings(simulate_embedding(rng, generate_identities(rng, 1)[0], 0.8), np.array(0.8))
    old_splitter.add_sample(make_sample(0, 0.8, None, True), vector)
    new_splitter.reclaim_encounter(replace(make_sample(1, 0.8, None, True), track_id=1), vector, [old_splitter])
    assert (len(old_splitter.finish()), new_splitter.finish()) == (1, [])


def test_resubmission_on_old_track_does_not_duplicate_reclaimed_encounter(calibration):
    rng = np.random.default_rng(25)
    identities = generate_identities(rng, 50)
    samples = [
        make_sample(step, 0.8, simulate_embedding(rng, identities[1], 0.8), after_discontinuity=step in (0, 6))
        for step in (0, 1, 2, 6)
    ]
    updates = [
        *samples[:3],
        replace(samples[3], track_id=1),
        replace(samples[2], observation_count=0, is_novel=True),
        TrackEnded(0),
        TrackEnded(1),
    ]
    recognitions = TrackRecognizer(
        build_synthetic_index(rng, identities, calibration), None, MatchCriteria(0.001)
    ).process_updates(updates)
    assert [(result.encounter_id, result.final) for result in recognitions] == [("0.1", False), ("0.1", True)]


@pytest.mark.parametrize("person_index", [0, 1], ids=["enrolled", "stranger"])
def test_settled_track_gets_final_decision_after_gallery_becomes_empty(calibration, person_index):
    rng = np.random.default_rng(26)
    identities = generate_identities(rng, 2)
    recognizer = TrackRecognizer(build_synthetic_index(rng, identities[:1], calibration), None, MatchCriteria(0.001))
    samples = [make_sample(step, 0.8, simulate_embedding(rng, identities[person_index], 0.8)) for step in range(5)]
    list(recognizer.process_updates(samples[:3]))
    assert not list(
        recognizer.set_index(GalleryIndex(TemplateSet([], np.zeros(0), np.zeros((0, EMBEDDING_SIZE)), 2), calibration))
    )
    (final,) = recognizer.process_updates([*samples[3:], TrackEnded(0)])
    assert (final.decision, final.candidates) == (["withdrawn", "unknown"][person_index], ())


@given(st.lists(st.floats(0.2, 0.9), min_size=1, max_size=6), st.integers(0, 1), st.sampled_from([1e-9, 1e-3]))
def test_preview_of_continuous_track_equals_final_decision(calibration, qualities, person_index, fpir):
    rng = np.random.default_rng(28)
    identities = generate_identities(rng, 2)
    recognizer = TrackRecognizer(build_synthetic_index(rng, identities[:1], calibration), None, MatchCriteria(fpir))
    embedding = simulate_embedding(rng, identities[person_index], 0.5)
    list(recognizer.process_updates([make_sample(step, quality, embedding) for step, quality in enumerate(qualities)]))
    (preview,), (final,) = recognizer.preview_final_decisions(), recognizer.finish()
    assert (preview.decision, preview.start, preview.final) == (final.decision, final.start, True)
    assert [candidate.person for candidate in preview.candidates] == [
        candidate.person for candidate in final.candidates
    ]
    assert preview.history


def test_index_change_invalidates_conclusive_decision(calibration):
    rng = np.random.default_rng(27)
    identities = generate_identities(rng, 2)
    recognizer = TrackRecognizer(build_synthetic_index(rng, identities[:1], calibration), None, MatchCriteria(0.001))
    samples = [make_sample(step, 0.8, simulate_embedding(rng, identities[0], 0.8)) for step in range(4)]
    list(recognizer.process_updates(samples[:2]))
    list(recognizer.set_index(build_synthetic_index(rng, identities, calibration)))
    (final,) = recognizer.process_updates([*samples[2:], TrackEnded(0)])
    assert final.fused_sample_count == 3  # Two precede the index change, and one makes the decision conclusive again.


def test_conclusive_decision_fuses_only_novel_or_discontinuous_samples(calibration):
    rng = np.random.default_rng(11)
    identities, (stranger,) = generate_identities(rng, 50), generate_identities(rng, 1)
    index = build_synthetic_index(rng, identities, calibration)

    def count_fused(identity, quality, **last_sample_fields):
        samples = [make_sample(step, quality, simulate_embedding(rng, identity, quality)) for step in range(4)]
        return recognize_track(index, 0.001, [*samples[:3], replace(samples[3], **last_sample_fields)])[
            -1
        ].fused_sample_count

    assert (count_fused(stranger, 0.8), count_fused(stranger, 0.3)) == (2, 3)
    assert count_fused(stranger, 0.8, is_novel=True) == count_fused(stranger, 0.8, after_discontinuity=True) == 3
    assert (count_fused(identities[0], 0.8), count_fused(identities[0], 0.8, after_discontinuity=True)) == (2, 3)


@pytest.mark.parametrize(("mix_weight", "event_count"), [(0.45, 1), (0, 2)])
def test_low_quality_samples_get_separate_event_only_if_dissimilar(calibration, mix_weight, event_count):
    rng = np.random.default_rng(23)
    identities, (stranger,) = generate_identities(rng, 50), generate_identities(rng, 1)
    good_embedding = simulate_embedding(rng, identities[1], 0.8)
    yawed_embedding = simulate_embedding(rng, normalize_vectors(stranger + mix_weight * identities[1]), 0.25)
    sequence = [(0.8, good_embedding)] * 2 + [(0.25, yawed_embedding)] * 5 + [(0.8, good_embedding)]
    samples = [
        make_sample(step, *arguments, after_discontinuity=step in (0, 2, 7)) for step, arguments in enumerate(sequence)
    ]
    assert (
        sum(
            result.final
            for result in recognize_track(build_synthetic_index(rng, identities, calibration), 0.001, samples)
        )
        == event_count
    )


@pytest.mark.parametrize(
    ("quality", "decision"),
    [
        (Quality(0.2, ("landmarks",)), "inconclusive"),
        (Quality(0.2, ("small",)), "unknown"),
        (Quality(0.5, ("landmarks",)), "unknown"),
    ],
)
def test_possibly_misaligned_face_is_inconclusive_rather_than_unknown(calibration, quality, decision):
    rng = np.random.default_rng(24)
    sample = replace(
        make_sample(0, quality.score, simulate_embedding(rng, generate_identities(rng, 1)[0], quality.score)),
        quality=quality,
    )
    assert [
        result.decision
        for result in recognize_track(
            build_synthetic_index(rng, generate_identities(rng, 50), calibration), 0.001, [sample]
        )
    ] == [decision]
