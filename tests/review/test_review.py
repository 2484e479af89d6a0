"""Tests of the review queue's entries and verdicts, with synthetic people and sightings."""

import pytest
from support.console_clients import generate_noise_jpeg, record_sighting, submit_review
from support.database import find_residual_images
from support.review_queue import ANN, BOB, count_stored_images, summarize_queue
from support.review_queue import store as store

from edgeface import EdgefaceError
from edgeface.api import console as api
from edgeface.review import entries, images, removal, retention, reviews, sightings


def test_repeated_search_assigns_sequence_numbers_but_adds_no_entry_or_crop(store):
    for stream in ("first", "second", "second"):
        record_sighting(store, "kept", ANN, final=False, stream=stream)
        record_sighting(store, "kept", ANN, stream=stream)
        record_sighting(store, "dropped", BOB, final=False, stream=stream)
        record_sighting(store, "dropped", stream=stream)
        record_sighting(store, "changed", BOB, final=False, stream=stream)
        record_sighting(store, "changed", ANN, stream=stream)
        assert summarize_queue(store) == [
            (ANN, "new", 2),
            (BOB, "withdrawn", 0),
            (BOB, "withdrawn", 0),
            (ANN, "new", 2),
        ]
        assert count_stored_images(store) == 4
    assert [event.seq for event in sightings.load_events(store, "second", 0, 99)] == list(range(1, 13))
    record_sighting(store, "dropped", BOB, stream="laxer")
    record_sighting(store, "kept", ANN, stream="another pack", start=7, end=9)
    assert [state for _, state, _ in summarize_queue(store)] == ["new", "new", "withdrawn", "new", "new"]


@pytest.mark.parametrize(
    ("first_review", "second_review", "expected_state", "expected_person"),
    [
        (("same", 1), ("same", 1), "confirmed", ANN),
        (("same", 2), ("same", 2), "confirmed", BOB),
        (("same", 1), ("same", 2), "unresolved", ANN),
        (("same", 1), ("different", 1), "unresolved", ANN),
        (("unsure", 1), ("unsure", 1), "unresolved", ANN),
        (("different", 1), ("different", 2), "rejected", ANN),
    ],
)
def test_confirmation_requires_two_distinct_reviewers_who_agree(
    store, first_review, second_review, expected_state, expected_person
):
    record_sighting(store, 1, ANN, BOB)
    assert submit_review(store, "ada", first_review[0], rank=first_review[1]) == "second"
    with pytest.raises(EdgefaceError, match="someone else's"):
        submit_review(store, "Ada", "same")
    assert submit_review(store, "ben", second_review[0], rank=second_review[1]) == expected_state
    with pytest.raises(EdgefaceError, match="was closed"):
        submit_review(store, "cy", "same")
    assert (summarize_queue(store), api.verify_audit(store.path).problems) == (
        [(expected_person, expected_state, 2)],
        [],
    )


def test_outdated_evidence_is_rejected_and_first_review_freezes_the_crops(store):
    record_sighting(store, 1, ANN, final=False)
    outdated_evidence = reviews.get_evidence_id(*entries.load_entries(store, [1]))
    record_sighting(store, 1, ANN)
    store.operator = "ada"
    with pytest.raises(EdgefaceError, match="newer pictures"):
        reviews.submit_review(store, 1, outdated_evidence, "same", 1, "")
    early_event = record_sighting(store, 2, ANN, final=False, crops=[generate_noise_jpeg("early")])
    submit_review(store, "ada", "same", entry_id=2)
    record_sighting(store, 2, ANN)
    (entry,) = entries.load_entries(store, [2])
    assert (entry.event, entry.decision_status) == (early_event, "final")
    assert images.load_crops(store, early_event.stream, early_event.seq) == (generate_noise_jpeg("early"),)


def test_verdict_on_withdrawn_entry_is_hidden_until_its_successor_is_decided(store):
    record_sighting(store, 1, ANN, final=False)
    submit_review(store, "ada", "different")
    for entry_id, name in enumerate((BOB, ANN), 2):
        record_sighting(store, 1, name, stream=name)
        for reviewer in ("ben", "cy"):
            assert entries.load_entries(store, [1], "ben")[0].reviews[0].verdict is None
            submit_review(store, reviewer, "unsure", entry_id=entry_id)
    assert entries.load_entries(store, [1])[0].reviews[0].verdict == "different"


def test_verdict_can_be_retracted_until_second_review_and_stays_recorded(store):
    record_sighting(store, 1, ANN)
    submit_review(store, "ada", "different", note="tical")
    store.operator = "ben"
    with pytest.raises(EdgefaceError, match="no verdict"):
        reviews.retract_review(store, 1)
    store.operator = "ada"
    reviews.retract_review(store, 1)
    (entry,) = entries.load_entries(store, [1], "ben")
    assert (entry.state, entry.reviews, entry.retracted_reviews[0].verdict) == ("new", (), None)
    assert entries.select_entry_ids(store, entries.EntryFilter(), "ada")[0] == [1]
    assert [submit_review(store, reviewer, "same") for reviewer in ("ada", "ben")] == ["second", "confirmed"]
    with pytest.raises(EdgefaceError, match="no longer"):
        reviews.retract_review(store, 1)
    assert [
        (retracted_review.verdict, retracted_review.note)
        for retracted_review in entries.load_entries(store, [1])[0].retracted_reviews
    ] == [("different", "tical")]
    assert [record.action for record in api.audit_log(store.path, actor="ada")] == ["review", "retract", "review"]
    removal.remove_people(store, [ANN])
    assert (api.verify_audit(store.path).problems, b"tical" in store.path.read_bytes()) == ([], False)


def test_withdrawal_erases_crops_unless_entry_is_confirmed_or_on_legal_hold(store, tmp_path):
    for encounter_id in (1, 2, 3):
        record_sighting(store, encounter_id, ANN, final=False)
    for reviewer in ("ada", "ben"):
        submit_review(store, reviewer, "same", entry_id=2)
    retention.place_legal_hold(store, 3, "case 7")
    for encounter_id in (1, 2, 3):
        record_sighting(store, encounter_id)
    assert summarize_queue(store) == [(ANN, "withdrawn", 0), (ANN, "confirmed", 2), (ANN, "new", 2)]
    retention.release_legal_hold(store, 3)
    assert find_residual_images([generate_noise_jpeg((encounter_id, 0)) for encounter_id in (1, 2, 3)], tmp_path) == [
        generate_noise_jpeg((2, 0))
    ]
