"""Check for identity switches when one person replaces another at the same position in the frame.

    uv run benchmarks/identity_switches.py SIGNERS [--rates 5 12.5 25 30 60] [--sample N] [--seed 0] [--pack P]

SIGNERS is Intel's sign-language footage, with a truth.csv of clip and person. For each ordered pair of people, the
first is in view initially. The second appears at a cut, in the clip's last 0.2 s (late cut), for 1.3 s (return) or
0.1 s (flash) before the first returns, or by crossing in front, and is sharp, soft, defocused or in drawn sunglasses.
Each clip is replayed with everyone enrolled, then with --annotate and only the first person enrolled. `--sample`
selects that many clips at random.

wrong name     an event with a candidate starts, ends or has its best sample at a time when that person is not in view
no event       the second person was in view for a second or more, and has no event
missed         someone enrolled, sharp and in view for a second or more was not named
exposed        the second person's face is not blurred in at least one frame of the annotated copy
left sharp     the fraction of frames in which the first person, a candidate, is not blurred

The exit status is 1 if there is a wrong name or an exposed face.
"""

import argparse
import csv
import random
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from itertools import permutations, product
from pathlib import Path

import av
import cv2
import numpy as np

import edgeface
from edgeface.demo import write_clip
from edgeface.inference.packs import load_pack
from edgeface.media.images import encode_jpeg
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.synthetic_occlusion import add_sunglasses

SOURCE_FRAME_RATE = 30
HEAD_SIZE, FRAME_WIDTH = 144, 384  # Both are in pixels. A head is a square crop around a face.
CENTER_LEFT = (FRAME_WIDTH - HEAD_SIZE) // 2  # This is the left edge of a centred head.
CONDITIONS = ("sharp", "soft", "defocused", "sunglasses")
# Each value is the second person's start time, their end time, and the clip's duration, in seconds.
CUT_TIMINGS = {"cut": (1.7, 3, 3), "late cut": (2.2, 2.4, 2.4), "return": (1.2, 2.5, 3.5), "flash": (1.2, 1.3, 2.4)}
CROSSING_SECONDS = 2.4  # The two people swap sides in this time.


@dataclass(frozen=True)
class SweepCase:
    """The parameters of one synthetic clip. `condition` applies only to the second person."""

    first_person: str
    second_person: str
    scenario: str
    condition: str
    frame_rate: float

    @property
    def file_name(self):
        return f"{self.first_person} {self.second_person} {self.scenario} {self.condition} {self.frame_rate:g}.mp4"

    def iter_positions(self):
        """Yield each frame's time and a dict of each visible person's left edge in pixels, from back to front."""
        start_time, end_time, duration = CUT_TIMINGS.get(self.scenario, (0, 0, CROSSING_SECONDS))
        for time in np.arange(round(duration * self.frame_rate)) / self.frame_rate:
            if self.scenario == "crossing":
                left = round((FRAME_WIDTH - HEAD_SIZE) * time / CROSSING_SECONDS)
                yield time, {self.first_person: left, self.second_person: FRAME_WIDTH - HEAD_SIZE - left}
            else:
                yield (
                    time,
                    {self.second_person if start_time <= time + 1e-6 < end_time else self.first_person: CENTER_LEFT},
                )


def extract_head_crops(clip, finder):
    """Return a dict from each of CONDITIONS to the signer's head crop in every frame of `clip`."""
    with av.open(str(clip)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    face, head_crops = min(finder.detect_in_photo(frames[0]), key=lambda face: face.center[1]), defaultdict(list)
    for frame in frames:
        face = (finder.detect_in_regions(frame, [finder.compute_region(face)]) or [face])[0]
        occluded_frame = add_sunglasses(frame, face.points, "testing", np.random.default_rng(0))[0]
        # The face is barely usable at the first sigma, and unusable at the second.
        blurred_frames = [cv2.GaussianBlur(frame, None, sigma) for sigma in (2.5, 4)]
        for condition, image in zip(CONDITIONS, (frame, *blurred_frames, occluded_frame), strict=True):
            head_crops[condition].append(cv2.getRectSubPix(image, (HEAD_SIZE, HEAD_SIZE), face.center.round().tolist()))
    return head_crops


def render_frames(case, head_crops):
    """Yield the frames of `case`, given `head_crops` keyed by person and then by condition."""
    for time, positions in case.iter_positions():
        frame = np.full((HEAD_SIZE + 48, FRAME_WIDTH, 3), 150, np.uint8)
        for person, left in positions.items():
            crops = head_crops[person][case.condition if person == case.second_person else "sharp"]
            looped_crops = crops + crops[::-1]
            frame[24 : 24 + HEAD_SIZE, left : left + HEAD_SIZE] = looped_crops[
                int(time * SOURCE_FRAME_RATE) % len(looped_crops)
            ]
        yield frame


def check_events(case, events, enrolled_names):
    """Return whether `events` have each of the errors "wrong name", "no event" and "missed"."""
    visible_times = defaultdict(list)
    for time, positions in case.iter_positions():
        for person in positions:
            visible_times[person].append(time)
    matches = [(event, event.candidates[0].person) for event in events if event.candidates]
    misattributed_events = [
        event
        for event, person in matches
        for timestamp in (event.start, event.time, event.end)
        if not np.isclose(visible_times[person], timestamp, atol=0.002).any()
    ]
    eligible_names = [
        person for person in (case.first_person, case.second_person) if len(visible_times[person]) >= case.frame_rate
    ]
    expected_names = {
        person
        for person in eligible_names
        if person in enrolled_names and (person == case.first_person or case.condition == "sharp")
    }
    second_person_events = [
        event
        for event in events
        if event.final and case.first_person not in [candidate.person for candidate in event.candidates[:1]]
    ]
    return {
        "wrong name": bool(misattributed_events),
        "no event": case.second_person in eligible_names and not second_person_events,
        "missed": bool(expected_names - {person for event, person in matches if event.final}),
    }


def count_unblurred_faces(case, original_path, annotated_path):
    """Count the annotated copy's faces whose centre differs from the original's by no more than encoding noise."""
    counts, center = Counter(), slice(HEAD_SIZE // 2 - 18, HEAD_SIZE // 2 + 18)
    with av.open(str(original_path)) as original_clip, av.open(str(annotated_path)) as annotated_clip:
        for (_, positions), *frames in zip(
            case.iter_positions(), original_clip.decode(video=0), annotated_clip.decode(video=0), strict=True
        ):
            original_image, annotated_image = (frame.to_ndarray(format="gray")[24:].astype(float) for frame in frames)
            for person, left in positions.items():
                is_unblurred = np.abs(original_image - annotated_image)[:, left:][center, center].mean() < 3
                if person == case.second_person:
                    counts["exposed"] |= bool(is_unblurred)
                elif len(positions) == 1 or abs(left - positions[case.second_person]) > HEAD_SIZE:
                    counts.update(frames=1, sharp=int(is_unblurred))
    return counts


def run_sweep(cases, clips_by_person, directory, pack):
    """Yield each case with its counts. Each person is rendered from their first clip and enrolled from their second."""
    finder = FaceCropper(load_pack(pack)).finder
    head_crops = {person: extract_head_crops(clips[0], finder) for person, clips in clips_by_person.items()}
    for person, clips in clips_by_person.items():
        (directory / f"{person}.jpg").write_bytes(encode_jpeg(extract_head_crops(clips[1], finder)["sharp"][0]))
        for gallery_name in ("everyone", person):
            edgeface.enroll(directory / f"{person}.jpg", directory / f"{gallery_name}.db", pack=pack)
    for first_person in clips_by_person:
        paths = {case: directory / case.file_name for case in cases if case.first_person == first_person}
        if not paths:
            continue
        for case, path in paths.items():
            write_clip(path, list(render_frames(case, head_crops)), Fraction(case.frame_rate))
        full_gallery_result = edgeface.replay(list(paths.values()), directory / "everyone.db")
        single_person_result = edgeface.replay(
            list(paths.values()), directory / f"{first_person}.db", annotate=directory / "copies"
        )
        for case, path in paths.items():
            counts = count_unblurred_faces(case, path, directory / "copies" / path.name)
            for result, enrolled_names in (
                (full_gallery_result, clips_by_person),
                (single_person_result, [first_person]),
            ):
                events = [event for event in result.events if event.source == str(path)]
                counts |= Counter(check_events(case, events, enrolled_names))
            yield case, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("signers", type=Path)
    parser.add_argument("--rates", type=float, nargs="+", default=[5, 12.5, 25, 30, 60])
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()
    clips_by_person, totals = defaultdict(list), defaultdict(Counter)
    for row in csv.DictReader((args.signers / "truth.csv").read_text().splitlines()):
        clips_by_person[row["person"]].append(args.signers / row["clip"])
    parameter_grid = product(permutations(clips_by_person, 2), [*CUT_TIMINGS, "crossing"], CONDITIONS, args.rates)
    cases = [SweepCase(*pair, *parameters) for pair, *parameters in parameter_grid]
    cases = random.Random(args.seed).sample(cases, min(args.sample or len(cases), len(cases)))
    error_types = ("wrong name", "no event", "missed", "exposed")
    with tempfile.TemporaryDirectory() as directory:
        for case, counts in run_sweep(cases, clips_by_person, Path(directory), args.pack):
            if errors := [error_type for error_type in error_types if counts[error_type]]:
                print(f"{case.file_name}: {', '.join(errors)}", flush=True)
            for row in (case.scenario, case.condition, f"{case.frame_rate:g} a second", "all"):
                totals[row].update(counts, clips=1)
    print(f"\n{'':14}" + "".join(f"{column:>12}" for column in ("clips", *error_types, "left sharp")))
    for row, counts in sorted(totals.items(), key=lambda item: (item[0] == "all", item[0] in CONDITIONS, item[0])):
        unblurred_fraction = counts["sharp"] / max(counts["frames"], 1)
        print(
            f"{row:14}"
            + "".join(f"{counts[column]:>12}" for column in ("clips", *error_types))
            + f"{unblurred_fraction:>12.0%}"
        )
    raise SystemExit(bool(totals["all"]["wrong name"] or totals["all"]["exposed"]))


if __name__ == "__main__":
    main()
