"""Tests of what the supervisor publishes when a worker dies or has searched an outdated index."""

from contextlib import closing

import pytest
from conftest import COLLINS, save_jpeg

import edgeface
from edgeface.media.streams.camera import Camera
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.recognition.results import Recognition
from edgeface.runtime.messages import Assignment, FramesProcessed, SourceLost
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.source_state import SourceState
from edgeface.runtime.workers.control_block import FixedControl
from edgeface.runtime.workers.worker import Worker
from edgeface.storage.database import Gallery


@pytest.fixture
def search(gallery):
    with closing(Gallery(gallery)) as store:
        yield GallerySearch(store, store.resolve_pack(None, None), 0.001, "live")


@pytest.fixture
def messages(search, clips):
    """A worker's `FramesProcessed` messages for the clip of Hopper and a stranger."""
    sent_messages, assignment = [], Assignment(Camera(source=str(clips / "both.mp4")), "cpu", search.criteria, False)
    Worker(assignment, PipelineModels.load(search.pack), FixedControl(search.index), sent_messages.append).run()
    return [message for message in sent_messages if isinstance(message, FramesProcessed)]


def handle_messages(state, messages):
    """Pass `messages` to `state`, and return the recognitions that it would publish."""
    return [item for message in messages for item in state.handle_message(message) if isinstance(item, Recognition)]


def summarize_recognitions(recognitions):
    return [
        (recognition.final, recognition.decision, *(candidate.person for candidate in recognition.candidates))
        for recognition in recognitions
    ]


def select_nonfinal_messages(messages):
    return [message for message in messages if not any(recognition.final for recognition in message.recognitions)]


def test_worker_sends_no_crop_embedding_or_ranking_for_stranger(messages):
    recognitions = [
        recognition
        for message in messages
        for recognition in (*message.recognitions, *message.previews.values())
        if recognition
    ]
    assert {
        (recognition.crops, recognition.fused_embedding) for recognition in recognitions if not recognition.candidates
    } == {((), None)}
    for recognition in recognitions:
        assert (
            recognition.best_sample.embedder_input,
            recognition.best_sample.features,
            recognition.ranking,
            recognition.history,
        ) == (
            None,
            None,
            (),
            (),
        )


def test_alert_gets_one_final_decision_if_worker_dies_after_any_message(search, messages):
    for message_count in range(len(messages) + 1):
        recognitions = handle_messages(
            SourceState("clip", search), [*messages[:message_count], SourceLost("died"), SourceLost("died again")]
        )
        matches = [recognition for recognition in recognitions if recognition.candidates]
        assert [recognition.final for recognition in matches] in ([], [False, True])
        assert all(recognition.crops for recognition in matches)
    assert matches


def test_worker_crash_closes_open_encounters_with_latest_samples(search, messages):
    recognitions = handle_messages(
        SourceState("clip", search), [*select_nonfinal_messages(messages), SourceLost("died")]
    )
    assert sorted(recognition.decision for recognition in recognitions if recognition.final) == ["candidate", "unknown"]
    early_recognition, final_recognition = (recognition for recognition in recognitions if recognition.candidates)
    assert final_recognition.end > early_recognition.end
    assert final_recognition.fused_sample_count > early_recognition.fused_sample_count


def test_worker_crash_keeps_the_windows_that_annotation_needs(search, messages):
    def get_candidate_windows(worker_messages):
        recognitions = handle_messages(SourceState("clip", search), worker_messages)
        return next(recognition.windows for recognition in recognitions if recognition.final and recognition.candidates)

    windows = get_candidate_windows([*select_nonfinal_messages(messages), SourceLost("died")])
    assert len(windows) > 1
    assert windows == get_candidate_windows(messages)[: len(windows)]


@pytest.mark.parametrize("change", ["remove", "expire"])
@pytest.mark.parametrize("worker_dies", [False, True])
def test_alert_is_withdrawn_if_person_is_removed_or_expires_before_worker_reloads_index(
    search, messages, gallery, change, worker_dies
):
    state, nonfinal_messages = SourceState("clip", search), select_nonfinal_messages(messages)
    assert summarize_recognitions(handle_messages(state, nonfinal_messages)) == [(False, "candidate", "hopper")]
    if change == "remove":
        edgeface.remove_people("hopper", gallery)
    else:
        edgeface.set_terms("hopper", gallery, expires="2020-01-01")
    search.refresh_snapshot()
    recognitions = handle_messages(state, [SourceLost("died")] if worker_dies else messages[-2:])
    assert [summary for summary in summarize_recognitions(recognitions) if summary[1] != "unknown"] == [
        (True, "withdrawn")
    ]
    assert not any(recognition.crops for recognition in recognitions)


def test_alert_from_outdated_index_is_not_published_for_removed_person(search, messages, gallery):
    edgeface.remove_people("hopper", gallery)
    search.refresh_snapshot()
    assert summarize_recognitions(handle_messages(SourceState("clip", search), messages)) == [(True, "unknown")] * 2


def test_alert_from_outdated_index_has_current_name_and_revision(search, messages, gallery, tmp_path):
    edgeface.rename_person("hopper", "Grace", gallery)
    edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery)
    search.refresh_snapshot()
    matches = [
        recognition for recognition in handle_messages(SourceState("clip", search), messages) if recognition.candidates
    ]
    assert summarize_recognitions(matches) == [(False, "candidate", "Grace"), (True, "candidate", "Grace")]
    assert {recognition.gallery for recognition in matches} == {search.index.state}
