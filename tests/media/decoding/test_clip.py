"""Tests of reading clips: colour conversion, frame geometry, frame times and damage reports."""

import re
from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from conftest import HOPPER, compose_frame
from hypothesis import given
from hypothesis import strategies as st
from support.clip_encoding import encode_clip

from edgeface.common.errors import InputError
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.container import DECODER_OPTIONS
from edgeface.media.decoding.timeline import TimestampNormalizer
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths

IMAGE = compose_frame((HOPPER, 20, 20), size=(320, 256))
NOISE_IMAGES = np.random.default_rng(0).integers(0, 255, (150, 64, 128, 3), np.uint8)


def read_clip(path, **options):
    """Return each frame's (time, RGB image), and the clip's damage message."""
    with closing(Clip(path, **options)) as clip:
        return [(frame.time, clip.to_rgb(frame)) for frame in clip.iter_frames()], clip.damage_message


def compute_mean_error(image, expected=IMAGE):
    assert image.shape == expected.shape
    return np.abs(image.astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("12:30 a.mkv", "libx264", "yuv422p10le"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.MOV", "libx265", "yuv420p10le"),
        ("a.mov", "mjpeg", "yuvj422p"),
        ("a.ts", "libx265", "yuv420p"),
        ("a.mpg", "mpeg2video", "yuv420p"),
        ("a.flv", "libx264", "yuv420p"),
        ("a.wmv", "wmv2", "yuv420p"),
    ],
)
@pytest.mark.parametrize("audio_frame_count", [0, 50])
def test_formats_decode_to_same_images_and_times(tmp_path, name, codec, pixel_format, audio_frame_count):
    encoder_options = {"bf": "2"} if codec == "libx264" else {}
    # The audio stream precedes the video stream, and is longer.
    audio_frame_count = 0 if name.endswith("flv") else audio_frame_count
    path = encode_clip(
        tmp_path / name, [IMAGE] * 5, codec=codec, pixels=pixel_format, tuning=encoder_options, sound=audio_frame_count
    )
    frames, damage_message = read_clip(path)
    assert damage_message is None
    assert [time for time, _ in frames] == pytest.approx([0, 0.04, 0.08, 0.12, 0.16])
    assert np.abs(frames[0][1].astype(int) - IMAGE).mean() < 4


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_variable_frame_rate_times_are_relative_to_first_frame(tmp_path, suffix):
    frames, damage_message = read_clip(encode_clip(tmp_path / f"a.{suffix}", [IMAGE] * 4, [250, 251, 260, 300]))
    assert ([time for time, _ in frames], damage_message) == (pytest.approx([0, 0.04, 0.4, 2]), None)


def test_wrong_declared_frame_rate_does_not_affect_times(tmp_path):
    with closing(Clip(encode_clip(tmp_path / "a.mkv", [IMAGE] * 6, rate=200))) as clip:
        assert [frame.time for frame in clip.iter_frames()] == pytest.approx(np.arange(6) / 25)
        assert (clip.frame_period, clip.damage_message) == (pytest.approx(0.04), None)


@given(st.lists(st.none() | st.floats(-1e6, 1e6), min_size=1, max_size=40))
def test_normalized_times_start_at_zero_and_strictly_increase(timestamps):
    normalizer = TimestampNormalizer(0.04, 600)
    times = [normalizer.normalize(timestamp) for timestamp in timestamps]
    assert times[0] == 0
    assert (np.diff(times) > 0).all()


@pytest.mark.parametrize("second_start_pts", [0, 500_000])
def test_times_continue_across_splice_that_changes_pts_size_and_aspect_ratio(tmp_path, second_start_pts):
    def set_pixel_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    first_path = encode_clip(tmp_path / "1.ts", [IMAGE] * 10, range(250, 260))
    narrow_image = cv2.resize(IMAGE, (80, 128), interpolation=cv2.INTER_AREA)
    second_path = encode_clip(
        tmp_path / "2.ts",
        [narrow_image] * 10,
        range(second_start_pts, second_start_pts + 10),
        prepare=set_pixel_aspect_ratio,
    )
    first_path.write_bytes(first_path.read_bytes() + second_path.read_bytes())
    frames, _ = read_clip(first_path)
    assert [time for time, _ in frames] == pytest.approx(np.arange(20) / 25)
    assert [image.shape[:2] for _, image in frames] == [(256, 320)] * 10 + [(128, 160)] * 10


def test_outlier_timestamp_does_not_affect_times(tmp_path):
    with av.open(encode_clip(tmp_path / "a.mkv", [IMAGE] * 6)) as source, av.open(tmp_path / "b.mp4", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.dts, packet.pts = stream, packet.pts, packet.pts + 900_000 * (index == 3)
            output.mux(packet)
    assert [time for time, _ in read_clip(tmp_path / "b.mp4")[0]] == pytest.approx(np.arange(6) / 25)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotated_or_mirrored_clip_is_decoded_upright(tmp_path, quarter_turns, is_mirrored):
    stored_image = np.rot90(IMAGE[:, ::-1] if is_mirrored else IMAGE, -quarter_turns)
    path = encode_clip(
        tmp_path / "a.mp4",
        [stored_image] * 2,
        prepare=lambda stream: stream.set_display_rotation(90 * quarter_turns, is_mirrored),
    )
    assert compute_mean_error(read_clip(path)[0][1][1]) < 4
    assert compute_mean_error(read_clip(path, upside_down=True)[0][1][1], IMAGE[::-1, ::-1]) < 4


@pytest.mark.parametrize("size", [(426, 240), (321, 255), (240, 426), (3840, 2160)])
def test_odd_portrait_and_4k_frame_sizes_are_decoded(tmp_path, size):
    image = cv2.resize(IMAGE, size)
    path = encode_clip(tmp_path / "a.mkv", [image], pixels="yuv444p", tuning={"preset": "ultrafast"})
    assert compute_mean_error(read_clip(path)[0][0][1], image) < 4


@pytest.mark.parametrize(
    ("matrix", "colorspace_code", "is_full_range"), [("ITU709", 1, False), ("ITU709", 1, True), ("ITU601", 6, True)]
)
def test_color_conversion_uses_stream_matrix_and_range(tmp_path, matrix, colorspace_code, is_full_range):
    color_bars = np.repeat(
        np.array([[[230, 30, 30], [30, 200, 60], [10, 10, 10], [245, 245, 245]]] * 64, np.uint8), 32, 1
    )
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "5"}, width=128, height=64)
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace_code, 1 + is_full_range
        frame = av.VideoFrame.from_ndarray(color_bars, format="rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=1 + is_full_range)
        container.mux(stream.encode(frame) + stream.encode())
    assert np.abs(read_clip(tmp_path / "a.mp4")[0][0][1].astype(int) - color_bars)[32, 16::32].max() <= 4


def test_grayscale_video_is_decoded_to_rgb(tmp_path):
    gray_image = cv2.cvtColor(cv2.cvtColor(IMAGE, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    assert (
        compute_mean_error(
            read_clip(encode_clip(tmp_path / "a.mkv", [gray_image], codec="ffv1", pixels="gray"))[0][0][1], gray_image
        )
        < 2
    )


def test_interlaced_frame_is_deinterlaced(tmp_path):
    combed_image = IMAGE.copy()
    combed_image[1::2] = np.roll(IMAGE, 14, axis=1)[1::2]
    path = encode_clip(
        tmp_path / "a.ts", [combed_image, IMAGE], pixels="yuv422p", tuning={"flags": "+ildct+ilme", "crf": "10"}
    )
    (_, moving_image), (_, static_image) = read_clip(path)[0]
    assert compute_mean_error(moving_image) < compute_mean_error(combed_image) / 3
    assert compute_mean_error(static_image) < 3


def test_cover_art_stream_is_ignored(tmp_path):
    with av.open(encode_clip(tmp_path / "a.mp4", [IMAGE] * 3)) as source, av.open(tmp_path / "b.mp4", "w") as output:
        cover_stream = output.add_stream("mjpeg", width=640, height=640, pix_fmt="yuvj420p")
        cover_stream.disposition = av.stream.Disposition.attached_pic
        stream = output.add_stream_from_template(source.streams.video[0])
        output.mux(cover_stream.encode(av.VideoFrame(640, 640, "yuvj420p")))
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            output.mux(packet)
    frames, damage_message = read_clip(tmp_path / "b.mp4")
    assert ([compute_mean_error(image) < 4 for _, image in frames], damage_message) == ([True] * 3, None)


RECORDER_FORMATS = [
    ("mkv", {}),
    ("mkv", {"sound": 150}),
    ("mkv", {"live": "1"}),
    ("mp4", {"movflags": "faststart"}),
    ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ("mp4", {"movflags": "faststart", "codec": "libx265"}),
    ("avi", {"codec": "mjpeg", "pixels": "yuvj420p"}),
    ("ts", {}),
]


@pytest.mark.parametrize(("suffix", "options"), RECORDER_FORMATS)
def test_truncated_clip_yields_available_frames_and_reports_truncation(tmp_path, suffix, options):
    path = encode_clip(tmp_path / f"a.{suffix}", list(NOISE_IMAGES), **options)
    assert read_clip(path)[1] is None
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5 + 7])
    frames, damage_message = read_clip(path)
    assert 70 < len(frames) < 100
    assert float(re.match(r"cut off at ([\d.]+) s", damage_message)[1]) == pytest.approx(frames[-1][0], abs=0.11)


@pytest.mark.parametrize(("suffix", "options"), RECORDER_FORMATS)
def test_damaged_spans_are_reported_and_later_frame_times_are_preserved(tmp_path, suffix, options):
    path = encode_clip(tmp_path / f"a.{suffix}", list(NOISE_IMAGES), **options)
    reference_frames, data = read_clip(path)[0], bytearray(path.read_bytes())
    for offset in (len(data) * 22 // 100, len(data) * 72 // 100):
        data[offset : offset + len(data) // 25] = bytes(len(data) // 25)
    path.write_bytes(data)
    frames, damage_message = read_clip(path)
    spans = np.array(re.findall(r"between ([\d.]+) s and ([\d.]+) s", damage_message), float).tolist()
    intact_indices = {
        round(time * 25) for time, image in frames if np.array_equal(image, reference_frames[round(time * 25)][1])
    }
    reported_indices = {
        index for index in range(150) if any(start - 0.15 <= index / 25 <= end + 0.15 for start, end in spans)
    }
    assert len(spans) >= 2
    assert intact_indices | reported_indices == set(range(150))
    assert reported_indices.isdisjoint([0, 15, 85])


@pytest.mark.parametrize(("relative_offset", "replacement"), [(-4, bytes(8)), (20, bytes(8)), (70, b"\xf7" * 400)])
def test_damaged_fragment_loses_only_its_own_frames(tmp_path, relative_offset, replacement):
    path = encode_clip(
        tmp_path / "a.mp4", list(NOISE_IMAGES[:75]), tuning={"sc_threshold": "0"}, movflags="frag_keyframe+empty_moov"
    )
    data = bytearray(path.read_bytes())
    offset = [match.start() for match in re.finditer(b"moof", data)][1] + relative_offset
    data[offset : offset + len(replacement)] = replacement
    path.write_bytes(data)
    frames, damage_message = read_clip(path)
    assert [round(time * 25) for time, _ in frames] == [*range(25), *range(50, 75)]
    assert damage_message == "damaged between 1.0 s and 2.0 s"


@pytest.mark.parametrize(
    ("corrupt_data", "expected_message"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: data[:30], "header is damaged or cut off"),
        (lambda data: data[: data.index(b"moov") - 50], "cut off before its header was written"),
        (lambda data: b"ffconcat version 1.0\nfile private.mp4\n", "not a video but a playlist"),
        (lambda data: b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.mp4\n", "not a video but a playlist"),
    ],
)
def test_invalid_video_file_is_rejected_with_cause(tmp_path, corrupt_data, expected_message):
    (tmp_path / "a.mp4").write_bytes(corrupt_data(encode_clip(tmp_path / "private.mp4", [IMAGE] * 2).read_bytes()))
    with pytest.raises(InputError, match=rf"a\.mp4: .*{expected_message}"):
        Clip(tmp_path / "a.mp4")


def test_unsupported_frame_size_is_rejected_at_open_or_mid_clip(tmp_path, monkeypatch):
    monkeypatch.setattr("edgeface.media.decoding.frames.MAX_FRAME_PIXELS", 10_000)
    small_clip = encode_clip(tmp_path / "1.ts", list(NOISE_IMAGES))
    large_clip = encode_clip(tmp_path / "2.ts", [IMAGE] * 2, [150, 151])
    with pytest.raises(InputError, match="320 x 256 are larger than the limit"):
        Clip(large_clip)
    with pytest.raises(InputError, match="thinner than the limit"):
        Clip(encode_clip(tmp_path / "3.ts", [np.zeros((2, 2000, 3), np.uint8)]))
    small_clip.write_bytes(small_clip.read_bytes() + large_clip.read_bytes())
    frames, damage_message = read_clip(small_clip)
    assert len(frames) == 150
    assert "not read after 6.0 s, where its frames of 320 x 256 are larger" in damage_message


def test_frames_above_decoder_max_pixels_report_size_limit(tmp_path, monkeypatch):
    monkeypatch.setitem(DECODER_OPTIONS, "max_pixels", "10000")
    frames, damage_message = read_clip(encode_clip(tmp_path / "a.avi", [IMAGE], codec="mjpeg", pixels="yuvj420p"))
    assert (frames, "larger than the limit" in damage_message) == ([], True)


def test_path_expansion_skips_duplicates_hidden_files_and_symlink_cycles(tmp_path):
    for name in ("a/1.MP4", "b/1.MP4", "a/._1.MP4", "a/1.srt", "@eaDir/1.MP4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "a" / "over").symlink_to(tmp_path / "b")
    (tmp_path / "b" / "back").symlink_to(tmp_path / "a")
    files, problems = expand_paths([tmp_path, tmp_path / "a/1.MP4", "rtsp://me:secret@127.0.0.1/1"], CLIP_SUFFIXES)
    assert files == [tmp_path / "a/1.MP4", tmp_path / "a/over/1.MP4"]
    assert problems == ["rtsp://...: only files can be read, not streams"]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("code", [0, 3, 8, 10, 11, 13, 14, 17, 200])
def test_unusual_color_tags_do_not_prevent_conversion(tmp_path, name, code):
    def set_color_tags(stream):
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = code

    path = encode_clip(tmp_path / "plain.mkv", [IMAGE] * 2)
    with av.open(str(path)) as source, av.open(str(tmp_path / name), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        tags = f"matrix_coefficients={code}:colour_primaries={code}:transfer_characteristics={code}"
        tag_filter = av.BitStreamFilterContext(f"h264_metadata={tags}", source.streams.video[0], stream)
        set_color_tags(stream)
        for packet in (packet for packet in source.demux() if packet.size):
            for tagged_packet in tag_filter.filter(packet):
                tagged_packet.stream = stream
                output.mux(tagged_packet)
    frames, damage_message = read_clip(tmp_path / name)
    assert damage_message is None
    assert compute_mean_error(frames[0][1]) < 6


@pytest.mark.parametrize(
    ("size", "pixel_aspect_ratio", "expected_width", "expected_notice"),
    [
        ((960, 1080), None, 1920, "-aspect 960:1080"),
        ((704, 288), None, 352, "-aspect 704:288"),
        ((960, 1080), Fraction(1), 960, "-aspect 1920:1080"),
        ((960, 1080), Fraction(2), 1920, None),
        ((720, 1280), None, 720, None),
    ],
)
def test_recorder_size_is_stretched_unless_tagged(tmp_path, size, pixel_aspect_ratio, expected_width, expected_notice):
    def set_aspect_ratio(stream):
        if pixel_aspect_ratio:
            stream.codec_context.sample_aspect_ratio = pixel_aspect_ratio

    path = encode_clip(tmp_path / "a.mp4", [cv2.resize(IMAGE, size)], prepare=set_aspect_ratio)
    with closing(Clip(path)) as clip:
        assert clip.to_rgb(next(clip.iter_frames())).shape == (size[1], expected_width, 3)
        assert expected_notice in clip.notice if expected_notice else clip.notice is None
