"""Tests of a clip's start time, camera and location. An unknown time is preferred to a wrong one."""

from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clip_encoding import encode_clip

from edgeface.common.datetimes import format_utc, parse_zone
from edgeface.common.errors import UsageError
from edgeface.media.metadata.clip_names import ParsedClipName, compile_name_pattern, parse_clip_name
from edgeface.media.metadata.recording import Conventions, RecordingReader, sort_by_start_time
from edgeface.media.metadata.start_time import TagTime, resolve_start_time

AXON_NAME, VM780_NAME = "Axon_Body_3_Video_2026-03-08_1314_X60A0000A.mp4", "VM780_0451_20260102091500.MP4"
MAX_VALID_TIME = datetime(2027, 1, 1, tzinfo=timezone.utc)


def write_tagged_clip(path, duration_seconds=2, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    muxer_options = {"movflags": "use_metadata_tags"} if set(tags) - {"creation_time", "location"} else {}
    return encode_clip(path, [np.zeros((16, 16, 3), np.uint8)] * 25 * duration_seconds, tags=tags, **muxer_options)


def read_recording(path, zone=None, patterns=(), local_tags=False, root_directories=()):
    return RecordingReader(Conventions.from_options(zone, patterns, local_tags), root_directories).read(path)


@pytest.mark.parametrize(
    ("name", "tag", "zone", "expected_utc", "expected_source_or_note"),
    [
        ("a.mp4", "2026-03-08T18:14:20", None, "2026-03-08T18:14:20", "tag"),
        ("a.mp4", "2026-03-08T18:14:20", "Asia/Tokyo", "2026-03-08T18:14:20", "tag"),
        (AXON_NAME, "2026-03-08T18:14:20", None, "2026-03-08T18:14:20", "tag"),
        (AXON_NAME, "2026-03-08T18:14:20", "America/Chicago", "2026-03-08T18:14:20", "tag"),
        (AXON_NAME, "2026-03-08T13:14:20", "America/Chicago", "2026-03-08T18:14:20", "local_tag"),
        (AXON_NAME, "2026-03-08T13:14:20", None, "2026-03-08T13:14:20", "may be local time"),
        (AXON_NAME, "2026-03-08T18:24:20", "America/Chicago", "2026-03-08T18:14:20", "end_tag"),
        (AXON_NAME, "2026-03-08T13:24:20", "America/Chicago", "2026-03-08T18:14:20", "local_tag"),
        (AXON_NAME, None, "america/chicago", "2026-03-08T18:14:00", "name"),
        (AXON_NAME, "1970-01-01T00:00:09", "-05:00", "2026-03-08T18:14:00", "never set"),
        (VM780_NAME, "2026-01-02T03:45:01", None, "2026-01-02T03:45:01", "tag"),
        ("2026-03-08.mp4", "2026-03-09T02:00:00", None, "2026-03-09T02:00:00", "tag"),
        (AXON_NAME, None, None, None, "give --time-zone"),
        (AXON_NAME, "2026-03-08T18:14:20", "Europe/Berlin", None, "disagree in Europe/Berlin"),
        (AXON_NAME, "2026-03-11T18:14:20", None, None, "disagree"),
        (AXON_NAME, "2026-03-08T16:41:00", None, None, "disagree"),
        ("2026-03-08.mp4", "2026-04-09T02:00:00", None, None, "disagree"),
        ("a.mp4", "2000-01-01T00:03:00", "UTC", None, "never set"),
        ("a.mp4", "2036-01-01T00:03:00", None, None, "future"),
        ("VID_20000101_000300.mp4", "2026-03-08T18:14:20", "UTC", None, "never set"),
        ("VID_20260308_023000.mp4", None, "America/Chicago", None, "never happened"),
        ("VID_20261101_013000.mp4", None, "America/Chicago", None, "happened twice"),
        ("VID_20261101_013000.mp4", "2026-11-01T07:30:00", "America/Chicago", "2026-11-01T07:30:00", "tag"),
    ],
)
def test_start_time_is_resolved_only_if_name_and_tag_agree(name, tag, zone, expected_utc, expected_source_or_note):
    tag_time = tag and TagTime(datetime.fromisoformat(tag), is_local=False)
    start = resolve_start_time(parse_clip_name(Path(name)), tag_time, 600, zone and parse_zone(zone), MAX_VALID_TIME)
    assert (start.time and format_utc(start.time)[:19]) == expected_utc
    assert expected_source_or_note == start.source or expected_source_or_note in start.note


@given(
    st.integers(0, 360 * 86400),
    st.sampled_from(["America/Chicago", "Europe/London", "Asia/Kathmandu", "Australia/Lord_Howe"]),
    st.integers(70, 1500),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 60]),
)
def test_start_time_is_never_wrong_when_zone_is_known(
    offset_seconds, zone, duration, is_local, is_end_time, precision_seconds
):
    start_time, zone = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=offset_seconds), parse_zone(zone)
    name_time = (
        (start_time - timedelta(seconds=offset_seconds % precision_seconds)).astimezone(zone).replace(tzinfo=None)
    )
    tag_time = (start_time + timedelta(seconds=duration * is_end_time)).astimezone(zone if is_local else timezone.utc)
    start = resolve_start_time(
        ParsedClipName(name_time, precision_seconds),
        TagTime(tag_time.replace(tzinfo=None), False),
        duration,
        zone,
        MAX_VALID_TIME,
    )
    assert start.time == start_time or (start.time is None and "clocks were changed" in start.note)


def test_ambiguity_between_utc_offset_and_duration_gives_no_start_time():
    start = resolve_start_time(
        parse_clip_name(Path(VM780_NAME)), TagTime(datetime(2026, 1, 2, 3, 45), False), 1800, None, MAX_VALID_TIME
    )
    assert (start.time, "--time-zone" in start.note) == (None, True)


def test_camera_precedence_is_name_then_serial_then_directory_then_model(tmp_path):
    expected_cameras = {
        write_tagged_clip(tmp_path / "dock/unit 7" / AXON_NAME, serial="S1"): "X60A0000A",
        write_tagged_clip(tmp_path / "dock" / VM780_NAME): "VM780_0451",
        write_tagged_clip(tmp_path / "dock/unit 7/VID_20260102_091500.mp4", serial="S1"): "S1",
        write_tagged_clip(tmp_path / "dock/2026-01-02/unit 7/DCIM/100MEDIA/a.mp4", model="Z9"): "unit 7",
        write_tagged_clip(tmp_path / "dock/b.mp4", model="Z9"): "Z9",
        write_tagged_clip(tmp_path / "dock/a.mp4"): None,
    }
    assert {
        path: read_recording(path, root_directories=[tmp_path / "dock"]).camera for path in expected_cameras
    } == expected_cameras


def test_custom_name_pattern_is_parsed(tmp_path):
    recording = read_recording(
        write_tagged_clip(tmp_path / "Wache (3) 02.01.26 09h15 x.mp4"), "Europe/Berlin", ["{camera} %d.%m.%y %Hh%M*"]
    )
    assert (recording.camera, format_utc(recording.start.time)) == ("Wache (3)", "2026-01-02T08:15:00.000Z")


@pytest.mark.parametrize("pattern", ["%Y%m%d%Q", "%Y%m%d%d", "%H%M", "clip"])
def test_invalid_name_pattern_is_rejected(pattern):
    with pytest.raises(UsageError, match="--name-pattern"):
        compile_name_pattern(pattern)


@pytest.mark.parametrize("zone_name", ["Chicago", "EST", "../etc/passwd", "+15:00", ""])
def test_invalid_time_zone_is_rejected(zone_name):
    with pytest.raises(UsageError, match="no time zone"):
        parse_zone(zone_name)


def test_old_gopro_firmware_tag_is_read_as_local_time(shared_directory):
    path = shared_directory / "data/video/gopro-walk.mp4"
    assert (read_recording(path).start.time, read_recording(path).location) == (None, (33.1268, -117.3273))
    # The clip's GPS track starts at 23:45:14 UTC.
    assert format_utc(read_recording(path, "America/Los_Angeles").start.time) == "2019-11-18T23:45:32.000Z"


def test_local_tags_and_tags_with_offset_are_converted_to_utc(tmp_path):
    local_clip = write_tagged_clip(tmp_path / "a.mp4", creation_time="2026-01-02T09:15:00Z")
    assert format_utc(read_recording(local_clip, "+02:00", local_tags=True).start.time) == "2026-01-02T07:15:00.000Z"
    apple_tags = {"com.apple.quicktime.creationdate": "2026-01-02T09:15:00+0100"}
    exported_clip = write_tagged_clip(tmp_path / "b.mov", creation_time="2026-05-05T10:00:00Z", **apple_tags)
    assert format_utc(read_recording(exported_clip).start.time) == "2026-01-02T08:15:00.000Z"


@pytest.mark.parametrize(
    ("tag", "expected_location"),
    [
        ("-33.8568+151.2153+012.3/", (-33.8568, 151.2153)),
        ("+4030.0-07415.0/", (40.5, -74.25)),
        ("+403000-0741500/", (40.5, -74.25)),
        ("+00.0000+000.0000/", None),
        ("+95.0+010.0/", None),
        ("Main Street", None),
    ],
)
def test_location_tag_is_parsed_as_iso_6709(tmp_path, tag, expected_location):
    assert read_recording(write_tagged_clip(tmp_path / "a.mkv", location=tag)).location == expected_location


@pytest.mark.parametrize(
    "names",
    [
        ["GOPR0007.MP4", "GP010007.MP4", "GP020007.MP4"],
        ["GH010007.MP4", "GH020007.MP4", "GH030007.MP4"],
        [f"U7_20260102091500_part{segment_number}.mp4" for segment_number in (9, 10, 11)],
    ],
)
def test_segments_with_same_tag_get_consecutive_start_times(tmp_path, names):
    paths = [write_tagged_clip(tmp_path / name, creation_time="2026-01-02T09:15:00Z") for name in names]
    recordings = sort_by_start_time([read_recording(path) for path in paths[::-1]])
    assert [(recording.path, recording.start.time.second) for recording in recordings] == list(
        zip(paths, (0, 2, 4), strict=True)
    )


def test_later_gopro_chapter_without_previous_one_has_no_start_time(tmp_path):
    start = read_recording(write_tagged_clip(tmp_path / "GH020007.MP4", creation_time="2026-01-02T09:15:00Z")).start
    assert (start.time, "later chapter" in start.note) == (None, True)
