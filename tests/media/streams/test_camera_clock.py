"""Tests of the mapping from a camera's timestamps to the local clock."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeface.media.streams.camera_clock import CameraClock


@given(st.lists(st.sampled_from([1 / 30, 1 / 30, 0, None, 0.034, -3600, 3600, 0.9, -0.3]), max_size=300))
def test_capture_time_stays_near_arrival_time_for_any_timestamps(deltas):
    clock, timestamp = CameraClock(), 0
    for index, delta in enumerate([1, *deltas]):
        timestamp += delta or 0
        assert (
            -11
            < clock.estimate_capture_time(None if delta is None else timestamp, index / 30) - index / 30
            <= 0.5 + 1e-9
        )
    assert clock.jump_count >= any(abs(delta or 0) > 2 for delta in deltas)


def test_bursty_arrival_preserves_frame_spacing():
    clock = CameraClock()
    times = [clock.estimate_capture_time(100 + index / 30, (index // 10 + 1) / 3) for index in range(600)]
    assert [end - start for start, end in itertools.pairwise(times)] == pytest.approx([1 / 30] * 599, abs=0.004)
