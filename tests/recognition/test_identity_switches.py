"""Tests of cuts from one person to another at the same position in real video.

benchmarks/identity_switches.py has a full sweep.
"""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from conftest import get_final_events

import edgeface
from edgeface.demo import write_clip
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.synthetic_occlusion import add_sunglasses

HEAD_SLICE = np.s_[20:212, 210:402]  # These rows and columns contain the head in every signer's clip.
# Each scenario is (frame rate, [(shot name, seconds), ...]).
# The shot "yes" shows signer-a, "milk" signer-b, and "eat" a stranger.
SCENARIOS = {
    "cut": (25, [("yes", 1.2), ("eat", 0.8)]),
    "enrolled": (60, [("yes", 1.2), ("milk", 0.5)]),
    "last moment": (5, [("yes", 2), ("eat", 0.2)]),
    "defocused": (12.5, [("yes", 1.2), ("defocused", 1.2)]),
    "sunglasses": (12.5, [("yes", 1.2), ("sunglasses", 1.2)]),
    "one frame": (30, [("yes", 0.5), ("eat", 1 / 30), ("yes", 0.5)]),
}


@pytest.fixture(scope="module")
def replay_output(shared_directory, tmp_path_factory):
    """The directory that holds the scenarios' clips and their annotated copies, and the final events."""
    directory, models, frames_by_shot = tmp_path_factory.mktemp("cuts"), shared_directory / "models", {}
    for name in ("yes", "eat", "milk"):
        with av.open(str(shared_directory / f"data/signers/clips/{name}.mkv")) as container:
            frames_by_shot[name] = [
                frame.to_ndarray(format="rgb24")[HEAD_SLICE].copy() for frame in container.decode(video=0)
            ]
    face = FaceCropper(load_pack("sface", models)).finder.detect_in_photo(stranger_image := frames_by_shot["eat"][0])[0]
    frames_by_shot["sunglasses"] = [add_sunglasses(stranger_image, face.points, "testing", np.random.default_rng(0))[0]]
    frames_by_shot["defocused"] = [cv2.GaussianBlur(stranger_image, None, 4)]
    for scenario, (frame_rate, _) in SCENARIOS.items():
        frames = [
            frames_by_shot[name][int(30 * index / frame_rate) % len(frames_by_shot[name])]
            for index, name in enumerate(get_frame_labels(scenario))
        ]
        write_clip(directory / f"{scenario}.mp4", frames, Fraction(frame_rate))
    edgeface.enroll(shared_directory / "data/signers/gallery", directory / "g.db", models=models)
    clips = [directory / f"{scenario}.mp4" for scenario in SCENARIOS]
    return directory, get_final_events(
        edgeface.replay(clips, directory / "g.db", annotate=directory / "out", models=models)
    )


def get_frame_labels(scenario):
    """Return the shot name of each frame in `scenario`."""
    frame_rate, shots = SCENARIOS[scenario]
    return [name for name, seconds in shots for _ in range(round(seconds * frame_rate))]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_candidate_event_ends_at_cut_and_next_person_gets_separate_event(replay_output, scenario):
    directory, events = replay_output
    events = sorted(
        (event for event in events if event.source == str(directory / f"{scenario}.mp4")), key=lambda event: event.start
    )
    names = [event.candidates[0].person if event.candidates else None for event in events]
    assert names == {"enrolled": ["signer-a", "signer-b"], "one frame": ["signer-a"]}.get(scenario, ["signer-a", None])
    for event, name in zip(events, names, strict=True):
        boundary_labels = {
            get_frame_labels(scenario)[round(time * SCENARIOS[scenario][0])] for time in (event.start, event.end)
        }
        assert not name or boundary_labels == {{"signer-a": "yes", "signer-b": "milk"}[name]}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_only_candidates_are_unblurred_in_annotated_copy(replay_output, scenario):
    unblurred_labels = []
    with (
        av.open(replay_output[0] / f"{scenario}.mp4") as clip,
        av.open(replay_output[0] / f"out/{scenario}.mp4") as copy,
    ):
        for label, *frames in zip(get_frame_labels(scenario), clip.decode(video=0), copy.decode(video=0), strict=True):
            original_patch, annotated_patch = (
                frame.to_ndarray(format="gray")[90:120, 80:115].astype(float) for frame in frames
            )
            unblurred_labels += [label] * bool(np.abs(original_patch - annotated_patch).mean() < 3)
    assert set(unblurred_labels) <= {"yes", "milk"}
    assert unblurred_labels.count("yes") >= get_frame_labels(scenario).count("yes") / 2


def test_cut_between_look_alikes_ends_first_event(replay_output, shared_directory):
    clip = shared_directory / "data/faults/cut-to-another-person.mp4"
    events = get_final_events(edgeface.replay(clip, replay_output[0] / "g.db", models=shared_directory / "models"))
    time_ranges = {event.candidates[0].person: (event.start, event.end) for event in events if event.candidates}
    assert 3.5 < time_ranges["signer-a"][1] < 4 <= time_ranges["signer-b"][0] < 4.5
