"""Tests of load shedding: which frames a delayed source skips, and how they are counted."""

from hypothesis import given
from hypothesis import strategies as st

from edgeface.runtime.workers.load_shedding import DROP_DELAY_SECONDS, LoadShedder
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS


def test_frames_lost_during_intra_refresh_count_as_shed():
    shedder, analyzed_count = LoadShedder(), 0
    for index in range(200):  # Step 50 is overloaded, step 60 is a recovery point, and steps 60 to 68 give no frame.
        timestamp = index * ANALYSIS_STEP_SECONDS * 1.001
        if shedder.should_decode(timestamp, 2.0 if index == 50 else 0.0, index == 60) and not 60 <= index < 69:
            analyzed_count += shedder.should_analyze(timestamp, 0.0)
    assert (analyzed_count, shedder.shed_count) == (181, 19)


@given(st.floats(0.001, 0.1), st.floats(0.001, 0.4))
def test_delay_is_bounded_and_every_due_frame_is_analyzed_or_shed(decode_seconds, analysis_seconds):
    shedder = LoadShedder()
    now = 0.0
    analyzed_count = 0
    next_due_time = 0.0
    for index in range(1200):
        now = max(now, capture_time := index / 30)
        if shedder.should_decode(capture_time, now - capture_time, index % 30 == 0):
            now += decode_seconds
            if capture_time >= next_due_time and shedder.should_analyze(capture_time, now - capture_time):
                now, analyzed_count = now + analysis_seconds, analyzed_count + 1
                assert now - capture_time <= DROP_DELAY_SECONDS + decode_seconds + analysis_seconds
        next_due_time = capture_time + ANALYSIS_STEP_SECONDS if capture_time >= next_due_time else next_due_time
    assert analyzed_count + shedder.shed_count == 240
    assert analyzed_count >= 20
    assert not shedder.shed_count or 4 * decode_seconds + analysis_seconds > ANALYSIS_STEP_SECONDS


def test_sustained_delay_temporarily_enables_on_demand_decoding_without_shedding():
    shedder, on_demand_timestamps = LoadShedder(), []
    for index in range(3300):
        timestamp, delay_seconds = index / 10, 0.5 if index in range(10, 14) or index in range(100, 120) else 0
        assert shedder.should_decode(timestamp, delay_seconds, False)
        assert shedder.should_analyze(timestamp, delay_seconds)
        on_demand_timestamps += [timestamp] * shedder.on_demand
    assert 10.5 <= on_demand_timestamps[0] < 11
    assert 70 < on_demand_timestamps[-1] < 312
    assert not shedder.shed_count
