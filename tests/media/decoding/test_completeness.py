"""Tests that footage is read completely or omissions are reported: in directories, at splices and after shedding."""

import gzip
import io
import os
import re
import struct
import threading
import zipfile
from contextlib import closing
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from conftest import HOPPER, parse_json_lines, run_cli, save_jpeg
from hypothesis import given
from hypothesis import strategies as st

from edgeface.common.errors import InputError
from edgeface.media.decoding.bitstream import BitstreamParser
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.mpegts import find_splice_offset
from edgeface.media.file_discovery import CLIP_SUFFIXES, PHOTO_SUFFIXES, expand_paths
from edgeface.media.streams.camera import Camera
from edgeface.media.streams.live_stream import LiveStream

TEXTURE = np.random.default_rng(0).integers(0, 255, (32, 200, 3), np.uint8).repeat(2, 0).repeat(2, 1)
RANDOM_BYTES = np.random.default_rng(1).bytes(40_000)
FRAME_COUNT, STEP_SECONDS = 100, 0.115
ENCODINGS = {
    "h264": ("libx264", "bframes=0"),
    "reordered": ("libx264", "bframes=3"),
    "open": ("libx264", "bframes=3:open-gop=1:keyint=24"),
    "refreshed": ("libx264", "bframes=0:intra-refresh=1"),
    "refreshed and reordered": ("libx264", "bframes=2:intra-refresh=1"),
    "hevc": ("libx265", "open-gop=0"),
    "plain hevc": ("libx265", "open-gop=0:bframes=0"),
    "open hevc": ("libx265", "open-gop=1"),
    "mpeg2": ("mpeg2video", ""),
}


@cache
def encode_clip(encoding, container="mpegts", start_pts=0, has_audio=False, **options):
    """Return the bytes of a four-second pan that has a key frame or a recovery point every second."""
    (codec, settings), file = ENCODINGS[encoding], io.BytesIO()
    settings = f"keyint=25:scenecut=0:b-adapt=0:{settings}"
    options_by_codec = {
        "libx264": {"preset": "veryfast", "x264-params": settings},
        "libx265": {"preset": "ultrafast", "x265-params": f"log-level=none:pools=none:{settings}"},
    }
    with av.open(file, "w", container, options) as output:
        stream = output.add_stream(codec, 25, {"threads": "1", **options_by_codec.get(codec, {})}, width=192, height=64)
        audio = output.add_stream("mp2", 48000, layout="mono") if has_audio else None
        for index in range(FRAME_COUNT):
            frame = av.VideoFrame.from_ndarray(TEXTURE[:, 2 * index : 2 * index + 192].copy(), format="rgb24")
            frame.pts, frame.time_base = start_pts + index, Fraction(1, 25)
            output.mux(stream.encode(frame))
            if audio:
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 1920), np.int16), format="s16", layout="mono")
                samples.sample_rate, samples.pts = 48000, 1920 * (start_pts + index)
                output.mux(audio.encode(samples))
        output.mux(stream.encode() + (audio.encode() if audio else []))
    return file.getvalue()


def demux_packets(data):
    """Return (byte offset, is_keyframe, payload) for each video packet in `data`."""
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pos, packet.is_keyframe, bytes(packet)) for packet in container.demux(video=0) if packet.size]


def cut_second_segment(data):
    """Return transport stream `data` from the PAT and PMT before its second key frame, as a recorder would cut it."""
    return data[[offset for offset, is_keyframe, _ in demux_packets(data) if is_keyframe][1] - 2 * 188 :]


def build_dahua_chunks(encoding):
    """Return the chunks of a DHAV file as FFmpeg's demuxer expects them, with a non-video chunk after each frame."""
    chunks = []
    for index, (_, is_keyframe, data) in enumerate(demux_packets(encode_clip(encoding))):
        stream_info = (
            bytes([0x80, 0, 192 // 8, 64 // 8, 0x81, 0, 8 if encoding == "h264" else 12, 25]) if is_keyframe else b""
        )
        date = 31 << 26 | 5 << 22 | 6 << 17 | index // 25
        for chunk_type, extension, body in (
            (0xFD if is_keyframe else 0xFC, stream_info, data),
            (0xF1, b"", bytes(200)),
        ):
            length = 32 + len(extension) + len(body)
            header = struct.pack("<4sB3xIIIHBx", b"DHAV", chunk_type, index, length, date, 40 * index, len(extension))
            chunks.append(header + extension + body + struct.pack("<4sI", b"dhav", length))
    return chunks


@pytest.fixture
def clip_reader(tmp_path):
    """A function that reads a clip from bytes, and returns each frame's (time, RGB bytes) and the closed `Clip`."""

    def read_clip(data, step_seconds=0, name="clip", threads=1):
        (tmp_path / name).write_bytes(data)
        with closing(Clip(tmp_path / name, threads)) as clip:
            return [
                (round(frame.time, 3), clip.to_rgb(frame).tobytes()) for frame in clip.iter_frames(step_seconds)
            ], clip

    return read_clip


def get_images(frames):
    return [image for _, image in frames]


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).write_bytes(data)


def get_reported_names(problems):
    return {os.path.basename(problem.partition(": ")[0]) for problem in problems}  # noqa: PTH119


def create_zip_bytes():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.mp4", b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("encoding", "container", "suffixes"),
    [
        ("h264", "h264", ".h264 .264 .avc .dav .H264"),
        ("hevc", "hevc", ".h265 .265 .hevc .dav"),
        ("h264", "dhav", ".dav"),
        ("plain hevc", "dhav", ".dav"),
        ("mpeg2", "mpeg2video", ".m1v .m2v .mpv"),
        ("mpeg2", "vob", ".mpe .m2p .vro .dav"),
        ("h264", "mpegts", ".tod .trp"),
        ("h264", "mp4", ".3g2 .3gpp .f4v .qt"),
        ("h264", "avi", ".divx"),
    ],
)
def test_recorder_formats_are_discovered_and_fully_decoded(tmp_path, clip_reader, encoding, container, suffixes):
    data = b"".join(build_dahua_chunks(encoding)) if container == "dhav" else encode_clip(encoding, container)
    for suffix in suffixes.split():
        frames, clip = clip_reader(data, name=f"a{suffix}")
        assert (frames, clip.damage_message, clip.notice) == (
            clip_reader(encode_clip(encoding), name=".reference")[0],
            None,
            None,
        )
    files, problems = expand_paths([tmp_path], CLIP_SUFFIXES)
    assert ({file.suffix for file in files}, problems) == (set(suffixes.split()), [])


def test_truncation_and_loss_in_dahua_file_are_reported(clip_reader):
    chunks = build_dahua_chunks("h264")
    assert re.match("cut off at 2.[01] s", clip_reader(b"".join(chunks[:101])[:-500])[1].damage_message)
    chunks[60:70] = [bytes(len(chunk)) for chunk in chunks[60:70]]
    assert clip_reader(b"".join(chunks))[1].damage_message == "damaged between 1.2 s and 2.0 s"


def test_skipped_file_is_reported_only_if_it_could_contain_footage(tmp_path, gallery):
    mp4, photo = encode_clip("h264", "mp4"), save_jpeg(tmp_path / "still.jpg", HOPPER).read_bytes()
    footage_files = {
        "0001": mp4,
        "a.mp4.bak": mp4,
        "notes.txt": encode_clip("h264"),
        "b.mxf": b"",
        "c.xyz": RANDOM_BYTES,
    }
    footage_files |= {
        "d.zip": create_zip_bytes(),
        "e.ts.gz": gzip.compress(mp4),
        "GL019999.LRV": mp4,
        "f.dat": build_dahua_chunks("h264")[0],
    }
    footage_files |= {"g.tmp": encode_clip("h264", "matroska")[:999], "h.raw": encode_clip("hevc", "hevc")[:999]}
    ignored_files = {
        "GL010123.LRV": mp4,
        "GX010123.THM": photo,
        "dji_1.LRF": mp4,
        "preview": photo,
        "index.dat": RANDOM_BYTES[:99],
    }
    ignored_files |= dict.fromkeys(
        ["a.srt", "a.xml", "a.json", "a.csv", "a.jsonl", "README"], "Grüße 1\r\n".encode() * 9999
    )
    ignored_files |= {
        "b.xlsx": create_zip_bytes(),
        "b.jsonl.gz": gzip.compress(b"{}"),
        "copy": gallery.read_bytes(),
        "g.db-shm": RANDOM_BYTES,
    }
    ignored_files |= {
        "c.heic": b"\0\0\0\x18ftypheic" + RANDOM_BYTES,
        "c.nef": RANDOM_BYTES,
        "c.pdf": b"%PDF" + RANDOM_BYTES,
        "empty": b"",
    }
    write_files(tmp_path, {"GX010123.MP4": mp4, "DJI_1.MP4": mp4, **footage_files, **ignored_files})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    files, problems = expand_paths([tmp_path, tmp_path], CLIP_SUFFIXES)
    assert [file.name for file in files] == ["DJI_1.MP4", "GX010123.MP4"]
    assert (get_reported_names(problems), len(problems)) == ({*footage_files, "unmounted"}, len(footage_files) + 1)
    assert "0001" not in get_reported_names(expand_paths([tmp_path, tmp_path / "0001"], CLIP_SUFFIXES)[1])


def test_unsupported_photo_is_reported_unless_it_has_readable_copy(tmp_path):
    write_files(tmp_path, dict.fromkeys(["1.JPG", "1.CR2", "2.NEF", "3.jxl", "4.mp4", "5.xyz", "6.zip"], RANDOM_BYTES))
    assert get_reported_names(expand_paths([tmp_path], PHOTO_SUFFIXES)[1]) == {"2.NEF", "3.jxl"}
    assert get_reported_names(expand_paths([tmp_path], PHOTO_SUFFIXES | CLIP_SUFFIXES)[1]) == {
        "2.NEF",
        "3.jxl",
        "5.xyz",
        "6.zip",
    }


def test_replay_searches_raw_stream_and_exits_with_error_for_skipped_file(tmp_path, gallery, clips):
    (directory := tmp_path / "export").mkdir()
    with av.open(clips / "both.mp4") as source, av.open(directory / "a.dav", "w", "h264") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            output.mux(packet)
    (directory / "b.bak").write_bytes((clips / "both.mp4").read_bytes())
    process = run_cli("replay", directory, "--gallery", gallery, "--jsonl", "-")
    assert (process.returncode, "b.bak: not searched" in process.stderr) == (1, True)
    assert {event["source"] for event in parse_json_lines(process.stdout) if event.get("candidates")} == {
        str(directory / "a.dav")
    }


@pytest.mark.parametrize("box_types", [[b"free"], [b"skip", b"uuid"]])
def test_boxes_between_moof_and_mdat_are_not_damage(clip_reader, box_types):
    data = encode_clip("h264", "mp4", movflags="frag_keyframe+empty_moov+default_base_moof+skip_trailer")
    padding, padded_data = b"".join(struct.pack(">I4s16x", 24, box_type) for box_type in box_types), bytearray(data)
    for match in reversed(list(re.finditer(b"trun", data))):
        field_offset = match.end() + 8  # This field holds the data's offset from the start of the fragment.
        struct.pack_into(
            ">I", padded_data, field_offset, struct.unpack_from(">I", data, field_offset)[0] + len(padding)
        )
        mdat_offset = data.index(b"mdat", field_offset) - 4
        padded_data[mdat_offset:mdat_offset] = padding
    frames, clip = clip_reader(padded_data)
    assert (frames, clip.damage_message) == (clip_reader(data)[0], None)
    mdat_offset = [match.start() for match in re.finditer(b"mdat", padded_data)][1]
    padded_data[mdat_offset - 4 : mdat_offset + 4] = bytes(8)
    assert clip_reader(padded_data)[1].damage_message == "damaged between 1.0 s and 2.0 s"


@pytest.mark.parametrize("start_pts", [0, FRAME_COUNT, 1000])
@pytest.mark.parametrize(
    ("encoding", "has_audio"), [("h264", False), ("reordered", True), ("hevc", False), ("mpeg2", True)]
)
def test_transport_stream_splice_is_not_damage(clip_reader, encoding, has_audio, start_pts):
    first_data = encode_clip(encoding, has_audio=has_audio)
    second_data = encode_clip(encoding, start_pts=start_pts, has_audio=has_audio)
    frames, clip = clip_reader(first_data + second_data)
    assert (get_images(frames), clip.damage_message) == (2 * get_images(clip_reader(first_data)[0]), None)


def test_splice_of_later_segments_or_larger_ts_packets_is_not_damage(clip_reader):
    ts_data = encode_clip("h264")
    parity_data = b"".join(ts_data[offset : offset + 188] + bytes(16) for offset in range(0, len(ts_data), 188))
    for data in (cut_second_segment(ts_data), encode_clip("h264", mpegts_m2ts_mode="1"), parity_data):
        assert clip_reader(3 * data)[1].damage_message is None


def test_splice_with_missing_reference_frames_is_damage(clip_reader):
    data = encode_clip("h264")
    assert clip_reader(data + data[demux_packets(data)[10][0] :])[1].damage_message == "damaged between 4.0 s and 4.6 s"
    assert clip_reader(2 * cut_second_segment(encode_clip("refreshed")))[1].damage_message.startswith(
        "damaged between 3.0 s and 3."
    )


@pytest.mark.parametrize("encoding", ["h264", "hevc"])
def test_packet_loss_in_first_frame_is_reported(clip_reader, encoding):
    data = encode_clip(encoding)
    assert clip_reader(data[: 20 * 188] + data[21 * 188 :])[1].damage_message == "damaged between 0.0 s and 1.0 s"


@given(st.integers(30, 70) | st.just(50), st.integers(1, 15), st.booleans())
def test_packet_loss_is_never_classified_as_splice(frame_index, lost_packet_count, is_frame_aligned):
    data = encode_clip("h264")
    offsets = [offset for offset, _, _ in demux_packets(data)]
    loss_end = offsets[frame_index] + 188 * (not is_frame_aligned)
    damaged_data = data[: loss_end - 188 * lost_packet_count] + data[loss_end:]
    previous_frame_offset = max(offset for offset in offsets if offset < loss_end - 188 * lost_packet_count)
    assert find_splice_offset(damaged_data[previous_frame_offset:], 0) is None


@pytest.mark.parametrize("encoding", ["refreshed", "refreshed and reordered", "open"])
@pytest.mark.parametrize("step_seconds", [0, STEP_SECONDS])
def test_lead_in_of_second_segment_is_notice_not_damage(clip_reader, encoding, step_seconds):
    data = cut_second_segment(encode_clip(encoding))
    reference_images = get_images(clip_reader(encode_clip(encoding))[0])
    (frames, clip) = clip_reader(data, step_seconds)
    assert set(get_images(frames)) <= set(reference_images)
    missing_seconds = (len(demux_packets(data)) - clip.frame_count) / 25
    expected_notice = (
        f"the first {max(missing_seconds, 0.1):.1f} s rest on the segment before, and could not be searched"
    )
    assert (clip.damage_message, clip.notice) == (None, expected_notice if missing_seconds else None)
    assert missing_seconds or encoding == "open"


def test_segment_shorter_than_intra_refresh_reports_cause(clip_reader):
    data = cut_second_segment(encode_clip("refreshed"))
    assert "segment rests on those before it" in clip_reader(data[: demux_packets(data)[4][0]])[1].damage_message


@pytest.mark.parametrize(("encoding", "container"), [("h264", "mpegts"), ("hevc", "mpegts"), ("h264", "h264")])
def test_start_between_keyframes_is_reported(clip_reader, encoding, container):
    data = encode_clip(encoding, container)
    frames, clip = clip_reader(data[demux_packets(data)[10][0] :])
    assert len(frames) == 75
    assert clip.damage_message == "starts between key frames, so 0.6 s before its first picture could not be searched"


@pytest.mark.parametrize("encoding", ["refreshed", "refreshed and reordered"])
def test_damaged_span_lasts_until_intra_refresh_completes(clip_reader, encoding):
    data = encode_clip(encoding)
    offsets = [offset for offset, _, _ in demux_packets(data)]
    frames, clip = clip_reader(data[: offsets[30]] + data[offsets[35] :])
    start, end = map(float, re.fullmatch(r"damaged between (\S+) s and (\S+) s", clip.damage_message).groups())
    corrupt_times = [time for time, image in set(frames) - set(clip_reader(data)[0])]
    assert 1 <= start <= min(corrupt_times) <= max(corrupt_times) <= end < 3


@pytest.mark.parametrize("container", ["mpegts", "mp4"])
@pytest.mark.parametrize(("step_seconds", "threads"), [(0, 1), (STEP_SECONDS, 1), (STEP_SECONDS, 3)])
def test_no_output_of_prior_pics_flag_drops_no_frames(clip_reader, container, step_seconds, threads):
    data = flagged_data = encode_clip("hevc", container)
    for _, is_keyframe, packet in demux_packets(data):
        if is_keyframe:
            header = re.search(rb"(?s)\0[\0-\xff]{2}([\x26\x28]\x01[\x80-\xbf].{8})", packet)[1]
            flagged_data = flagged_data.replace(header, header[:2] + bytes([header[2] | 0x40]) + header[3:])
    with av.open(io.BytesIO(flagged_data)) as av_container:
        assert len(list(av_container.decode(video=0))) < FRAME_COUNT
    frames, clip = clip_reader(flagged_data, step_seconds, threads=threads)
    assert (frames, clip.frame_count, clip.damage_message) == (clip_reader(data, step_seconds)[0], FRAME_COUNT, None)


def test_end_of_sequence_before_cra_drops_no_frames(clip_reader):
    packets = demux_packets(encode_clip("open hevc", "hevc"))
    keyframe_index = [index for index, (_, is_keyframe, _) in enumerate(packets) if is_keyframe][1]
    first_data, second_data = (
        b"".join(data for _, _, data in sequence) for sequence in (packets, packets[keyframe_index:])
    )
    frames = clip_reader(first_data + b"\0\0\1\x48\x01" + second_data)[0]
    assert get_images(frames) == get_images(clip_reader(first_data)[0] + clip_reader(second_data)[0])


@given(st.sampled_from(["h264", "hevc"]), st.booleans(), st.lists(st.binary(max_size=9), max_size=4))
def test_bitstream_parser_accepts_arbitrary_bytes(codec, is_length_prefixed, nal_units):
    context = av.CodecContext.create(codec, "r")
    context.extradata = b"\1" + b"\xff" * 30 if is_length_prefixed else None
    prefixes = [(len(nal_unit) + 1).to_bytes(4, "big") if is_length_prefixed else b"\0\0\1" for nal_unit in nal_units]
    packet = av.Packet(
        b"".join(prefix + b"\6" + nal_unit for prefix, nal_unit in zip(prefixes, nal_units, strict=True)) + b"\xff"
    )
    packet.is_keyframe, parser = True, BitstreamParser(context)
    assert parser.get_recovery_frame_count(packet) >= 0
    assert parser.is_random_access_point(packet) in (True, False)
    assert parser.has_valid_nal_lengths(packet) != is_length_prefixed  # No length prefix covers the last byte.


@pytest.mark.parametrize("encoding", ["h264", "open", "refreshed", "refreshed and reordered", "open hevc"])
@pytest.mark.parametrize("frames_before_keyframe", [0, 5])
def test_frames_after_shedding_have_no_stale_pixels(tmp_path, clip_reader, encoding, frames_before_keyframe):
    data, frames, warnings = encode_clip(encoding), [], []
    keyframe_index = [index for index, (_, is_keyframe, _) in enumerate(demux_packets(data)) if is_keyframe][2]
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    with closing(LiveStream(Camera(source=str(pipe)))) as stream, pytest.raises(InputError, match="ended"):  # noqa: PT012
        for item in stream.iter_frames(
            lambda *_: not 10 < stream.received_frame_count <= keyframe_index - frames_before_keyframe
        ):
            warnings.append(item) if isinstance(item, str | None) else frames.append(item.decode())
    reference_images = get_images(clip_reader(data)[0])
    assert {stream.to_rgb(frame).tobytes() for frame in frames} <= set(reference_images)
    assert sum(frame.index >= keyframe_index for frame in frames) > 25
    assert "damaged frames" not in warnings


@pytest.mark.parametrize(
    ("encoding", "expected_deferred_gops"), [("h264", {1, 2}), ("refreshed", set()), ("open", set())]
)
def test_live_stream_defers_only_deferrable_gops_and_decodes_same_images(
    tmp_path, clip_reader, encoding, expected_deferred_gops
):
    data, pending_frames = encode_clip(encoding), []
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    with closing(LiveStream(Camera(source=str(pipe)))) as stream:
        with pytest.raises(InputError, match="ended"):
            pending_frames.extend(
                filter(None, stream.iter_frames(lambda *_: True, 0, lambda: stream.received_frame_count < 60))
            )
        assert {frame.index // 25 for frame in pending_frames if frame.prefetch} == expected_deferred_gops
        reversed_images = [stream.to_rgb(frame.decode()).tobytes() for frame in pending_frames[::-1]]
    assert reversed_images[::-1] == get_images(clip_reader(data)[0])[: len(pending_frames)]
    assert len(pending_frames) > 90
