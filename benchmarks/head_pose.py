"""Measure recognition under head roll, head yaw and motion in low-quality video, at the default threshold.

    uv run benchmarks/head_pose.py DATA [roll] [late] [yaw] [turning] [stacking] [--pack P]

DATA holds signers/{gallery,clips,truth.csv} and poses/{gallery,probes/<person>/pitch+0_yaw-15.jpg}.
"""

import argparse
import csv
import re
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path

import cv2
import numpy as np
from synthetic_clips import iter_first_frames

import edgeface
from edgeface.common.options import DEFAULT_FPIR, MEASUREMENT_FPIR
from edgeface.demo import write_clip
from edgeface.evaluation.fitting.camera_simulation import SimulatedCamera
from edgeface.evaluation.fitting.labeled_samples import SampleExtractor, build_sample_index, create_keyed_rng
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import load_pack
from edgeface.media.images import read_photo
from edgeface.recognition.results import MatchCriteria
from edgeface.recognition.track_recognizer import TrackRecognizer
from edgeface.tracking.best_shot import BestShotSettings
from edgeface.tracking.processor import FrameProcessor, ProcessorSettings
from edgeface.tracking.stacking import StackingSettings
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.transforms import build_square_transform, warp_crop

FRAME_RATE = Fraction(30, 5)  # Clips contain only the frames that a search of 30 fps video would analyse.
LOW_QUALITY_CAMERA = SimulatedCamera(
    np.full(3, 0.6), 1, False, blur_sigma=0.7, max_motion_blur=2, noise=6, jpeg_quality=60, haze=0, codec="h264"
)
# Each pose is (pitch, yaw) in degrees. The head turns to one side and up, across to the other side and down, and back.
POSE_SEQUENCE = [*((0, yaw) for yaw in range(0, 76, 15)), *((30, yaw) for yaw in range(75, -76, -15))]
POSE_SEQUENCE += [(0, -75), *((-30, yaw) for yaw in range(-75, 1, 15)), (0, 0)]


def iter_signer_clips(data_directory):
    """Yield (person, is enrolled, every fifth frame) for each clip in the signers data set."""
    for row in csv.DictReader((data_directory / "signers/truth.csv").read_text().splitlines()):
        frames = list(iter_first_frames(data_directory / "signers" / row["clip"], 1000))[::5]
        yield row["person"], (data_directory / "signers/gallery" / row["person"]).is_dir(), frames


def group_final_events(result):
    """Return a dict from each source to its final events."""
    events_by_source = defaultdict(list)
    for event in result.events:
        events_by_source[event.source] += [event] * event.final
    return events_by_source


def get_top_names(events):
    """Return the set of names that are the first candidate of any of `events`."""
    return {event.candidates[0].person for event in events if event.candidates}


def rotate_frames(frames, angle):
    """Return `frames` rotated about their centre by `angle` degrees, as 640 x 640 images."""
    transform = build_square_transform(np.array(frames[0].shape[1::-1]) / 2, 640, 640, -angle)
    return [warp_crop(frame, transform, 640) for frame in frames]


# The next five functions are selected on the command line by their `__name__`.
def roll(data_directory, pack, work_directory):
    """Measure recognition of the signers with the camera rolled, in steps of 15 degrees."""
    edgeface.enroll(data_directory / "signers/gallery", work_directory / "g.db", pack=pack)
    truth = {}
    for clip_index, (person, is_enrolled, frames) in enumerate(iter_signer_clips(data_directory)):
        for angle in range(0, 360, 15):
            write_clip(path := work_directory / f"{clip_index}-{angle}.mp4", rotate_frames(frames, angle), FRAME_RATE)
            truth[str(path)] = person, is_enrolled, angle
    result = edgeface.replay(list(truth), work_directory / "g.db")
    events = group_final_events(result)
    misses_by_angle = Counter(
        angle
        for path, (person, is_enrolled, angle) in truth.items()
        if is_enrolled and person not in get_top_names(events[path])
    )
    false_match_count = sum(
        bool(event.candidates) and event.candidates[0].person != truth[event.source][0] for event in result.events
    )
    mated_count = sum(is_enrolled for _, is_enrolled, _ in truth.values())
    unknown_count = sum(event.decision == "unknown" for path in truth if truth[path][1] for event in events[path])
    print(f"roll: found {mated_count - misses_by_angle.total()} of {mated_count}; missed at {dict(misses_by_angle)}")
    print(
        f"  of {len(truth)} clips, {false_match_count} have a wrong name"
        f" and {sum(not events[path] for path in truth)} no event"
    )
    print(f"  enrolled people's clips have {unknown_count} `unknown` events")


def late(data_directory, pack, work_directory):
    """Measure recognition of rotated signers who appear mid-clip, when each scan tries upright and one other roll."""
    edgeface.enroll(data_directory / "signers/gallery", work_directory / "g.db", pack=pack)
    truth, rng = {}, np.random.default_rng(0)
    for clip_index, (person, _, frames) in enumerate(clip for clip in iter_signer_clips(data_directory) if clip[1]):
        for angle in range(45 + clip_index % 3 * 15, 330, 45):
            blank_frames = [np.full((640, 640, 3), 120, np.uint8)] * rng.integers(1, int(7 * FRAME_RATE))
            write_clip(
                path := work_directory / f"{clip_index}-{angle}.mp4",
                blank_frames + rotate_frames(frames, angle),
                FRAME_RATE,
            )
            truth[str(path)] = person
    for thorough in (False, True):
        events = group_final_events(edgeface.replay(list(truth), work_directory / "g.db", thorough=thorough))
        hit_count = sum(get_top_names(events[path]) == {person} for path, person in truth.items())
        print(f"late{', thorough' * thorough}: found {hit_count} of {len(truth)}")


def yaw(data_directory, pack, work_directory):
    """Measure recognition of photos by yaw, at 0 and 30 degrees of pitch, against one frontal photo."""
    edgeface.enroll(data_directory / "poses/gallery", work_directory / "g.db", pack=pack)
    outcomes_by_angle = defaultdict(list)
    for path, events in group_final_events(
        edgeface.identify(data_directory / "poses/probes", work_directory / "g.db")
    ).items():
        person, angle = Path(path).parent.name, int(re.findall(r"yaw[+-](\d+)", path)[0])
        outcomes_by_angle[angle].append((person in get_top_names(events), bool(get_top_names(events) - {person})))
    for angle, (hits, false_matches) in sorted(
        (angle, np.transpose(outcomes)) for angle, outcomes in outcomes_by_angle.items()
    ):
        print(f"yaw {angle}: {hits.mean():.0%} of {len(hits)} named, {false_matches.sum()} wrongly")


def turning(data_directory, pack, work_directory):
    """Measure recognition in low-quality 320 x 240 video that cross-fades through the photos of POSE_SEQUENCE."""
    edgeface.enroll(data_directory / "poses/gallery", work_directory / "g.db", pack=pack)
    for person in sorted((data_directory / "poses/probes").iterdir()):
        images = [
            cv2.resize(read_photo(person / f"pitch{pitch:+}_yaw{yaw:+}.jpg"), (192, 144), interpolation=cv2.INTER_AREA)
            for pitch, yaw in POSE_SEQUENCE
        ]
        images = [cv2.copyMakeBorder(image, 48, 48, 64, 64, cv2.BORDER_REPLICATE) for image in images]
        frames = [
            cv2.addWeighted(image, 1 - weight, next_image, weight, 0)
            for image, next_image in pairwise(images)
            for weight in (0, 0, 0.15, 0.85)
        ]
        write_clip(
            work_directory / f"{person.name}.mp4",
            LOW_QUALITY_CAMERA.record_video(frames, create_keyed_rng(0, person.name)),
            FRAME_RATE,
        )
    events = group_final_events(edgeface.replay(sorted(work_directory.glob("*.mp4")), work_directory / "g.db"))
    hit_count = sum(get_top_names(clip_events) == {Path(path).stem} for path, clip_events in events.items())
    print(f"turning: {hit_count} of {len(events)} named; tracks for each: {sorted(map(len, events.values()))}")


def stacking(data_directory, pack, _):
    """Compare scores with and without stacking, on downscaled and noisy clips of the signers, who talk and turn."""
    pack = load_pack(pack)
    clips = [(person, frames) for person, is_enrolled, frames in iter_signer_clips(data_directory) if is_enrolled]
    cropper, embedder = FaceCropper(pack), Embedder(pack)
    photos = list_labeled_files(data_directory / "signers/gallery")[0]
    index = build_sample_index(
        [SampleExtractor(cropper, embedder, simulated_frame_count=0)(photo)[0] for photo in photos],
        load_calibration(pack),
    )
    for size, noise in (((320, 240), 6), ((400, 300), 10), ((640, 480), 16)):
        scores = defaultdict(list)
        for seed, (person, frames) in enumerate(clips * 2):
            resized_frames = [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames]
            degraded_frames = replace(LOW_QUALITY_CAMERA, noise=noise).record_video(
                resized_frames, np.random.default_rng(seed)
            )
            for name, settings in (("without", StackingSettings(max_observations=1)), ("with", StackingSettings())):
                processor = FrameProcessor(cropper, ProcessorSettings(best_shot=BestShotSettings(stacking=settings)))
                step_outputs = (
                    processor.process_frame(frame_index, float(frame_index / FRAME_RATE), frame.copy)
                    for frame_index, frame in enumerate(degraded_frames)
                )
                decisions = TrackRecognizer(index, embedder, MatchCriteria(MEASUREMENT_FPIR)).process_updates(
                    [*chain(*step_outputs), *processor.finish()]
                )
                mated_matches = [
                    match
                    for decision in decisions
                    if decision.final
                    for match in decision.ranking
                    if match.person == person
                ]
                scores[name].append(
                    max(((match.score, match.fpir <= DEFAULT_FPIR) for match in mated_matches), default=(0, False))
                )
        for name, (cosines, hits) in ((name, np.transpose(rows)) for name, rows in scores.items()):
            print(f"{size}, noise {noise}, {name} stacking: cosine {cosines.mean():.3f}, found {hits.mean():.0%}")


def main():
    benchmarks = {benchmark.__name__: benchmark for benchmark in (roll, late, yaw, turning, stacking)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(benchmarks))
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()

    cv2.setNumThreads(1)
    for name in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](args.data, args.pack, Path(directory))


if __name__ == "__main__":
    main()
