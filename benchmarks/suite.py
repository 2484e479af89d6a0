"""Time the user-facing commands and functions on small and large inputs. Each job is a new process, start-up included.

    uv run benchmarks/suite.py CLIPS PHOTOS --work DIRECTORY [--pack P]... [--only PATTERN] [--faces FACES]
        [--videos REAL_CLIPS]

PHOTOS is a directory to enrol. FACES has several photos of each person, for the studies, and a pairs file beside it.
The work directory caches the clips that are generated from the first of CLIPS, and galleries of the people in PHOTOS.
"""

import re
import shutil
import subprocess
import sys
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Annotated

import av
import numpy as np
import synthetic_clips
import typer
from command import EDGEFACE_COMMAND, measure_command

from edgeface.common.parallel import count_cores
from edgeface.media.file_discovery import CLIP_SUFFIXES, PHOTO_SUFFIXES, expand_paths

SCRIPT_DIRECTORY = Path(__file__).parent
RESOLUTIONS = {"720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160)}
# The decoding baseline uses one single-threaded process for each core, as edgeface's workers do.
DECODE_SCRIPT = """import av, sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
def decode(path):
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        for _ in container.decode(video=0): pass
list(ProcessPoolExecutor(int(sys.argv[1]), get_context("fork")).map(decode, sys.argv[2:]))"""


class BenchmarkSuite:
    """An iterable of jobs. Each is a name, and a function that prepares it and returns its command and input clips."""

    def __init__(self, clips, photos, faces, videos, work_directory, pack):
        self.clips, self.photos = expand_paths([clips], CLIP_SUFFIXES)[0], expand_paths([photos], PHOTO_SUFFIXES)[0]
        self.photos_directory = photos
        self.faces_directory = faces
        self.work_directory = work_directory
        self.pack = pack
        self.videos = expand_paths([videos], CLIP_SUFFIXES)[0] if videos else []

    def __iter__(self):
        photo_count = len(self.photos)
        yield "`--help`", lambda: ([*EDGEFACE_COMMAND, "--help"], [])
        yield (
            "`enroll`, 1 photo",
            lambda: self.prepare_enroll(self.photos[0], self.work_directory / "scratch.db", "--name", "A"),
        )
        yield (
            f"`enroll`, {photo_count:,} photos",
            lambda: self.prepare_enroll(self.photos_directory, self.work_directory / f"{self.pack_name}.db"),
        )
        yield "`identify`, 1 photo", lambda: (self.build_command("identify", self.photos[0]), [])
        yield (
            f"`identify`, {min(photo_count, 200)} photos",
            lambda: (self.build_command("identify", *self.photos[:200]), []),
        )
        yield "Python `identify`, 1 photo", lambda: (self.build_python_command("identify", self.photos[0]), [])
        yield "`replay`, 1 clip", lambda: self.prepare_replay(self.clips[:1])
        yield "Python `replay`, 1 clip", lambda: (self.build_python_command("replay", self.clips[0]), self.clips[:1])
        yield (
            "`run`, 10 s of 1080p",
            lambda: (
                self.build_command("run", self.make_resized_clips("1080p", "h264", 2)[0], *self.publish_options),
                [],
            ),
        )
        yield (
            "`replay --annotate`, 1 clip",
            lambda: self.prepare_replay(self.clips[:1], "--annotate", self.clear_directory("copies")),
        )
        yield (
            f"`replay --ray local`, {len(self.clips)} clips",
            lambda: self.prepare_replay(self.clips, "--ray", "local"),
        )
        clip_factories = {f"{len(self.clips)} clips": lambda: self.clips}
        clip_factories |= {
            f"{resolution} {codec}": partial(self.make_resized_clips, resolution, codec)
            for resolution in RESOLUTIONS
            for codec in ("h264", "h265")
        }
        clip_factories |= {
            f"no faces, {codec}": partial(self.make_synthetic_clips, 0, 180, codec)
            for codec in synthetic_clips.ENCODERS
        }
        clip_factories |= {"30 faces": partial(self.make_synthetic_clips, 30, 10)}
        clip_factories |= {path.name: partial(self.duplicate_clip, path) for path in self.videos}
        for label, make_clips in clip_factories.items():
            yield f"`replay`, {label}", lambda make_clips=make_clips: self.prepare_replay(make_clips())
            yield (
                f"Decoding alone, {label}",
                lambda make_clips=make_clips: (
                    [sys.executable, "-c", DECODE_SCRIPT, count_cores(), *make_clips()],
                    make_clips(),
                ),
            )
        for name, seconds in (("1 minute", 60), ("4 hours", 4 * 3600)):
            yield (
                f"`replay`, {name} of 360p",
                lambda seconds=seconds: self.prepare_replay(self.make_sparse_clip(seconds)),
            )
        for event_count in (1000, 100_000):
            yield f"Catching up on {event_count:,} candidates", partial(self.prepare_catch_up, event_count)
        if self.faces_directory:
            for study, options in self.get_study_options().items():
                arguments = [
                    "evaluate",
                    study,
                    self.faces_directory,
                    *options,
                    "--report",
                    self.work_directory / "report",
                ]
                yield (
                    f"`evaluate {study}`",
                    lambda arguments=arguments: ([*EDGEFACE_COMMAND, *arguments, "--pack", self.pack], []),
                )

    @property
    def pack_name(self):
        return Path(self.pack).stem

    @property
    def publish_options(self):
        return "--publish", f"ipc://{self.work_directory}/events"

    def get_study_options(self):
        """Return the extra arguments for each study. `pairs` is included only if its pairs file exists."""
        pairs_path = self.faces_directory.with_name(f"{self.faces_directory.name}-pairs.txt")
        return {
            **({"pairs": ["--pairs", pairs_path]} if pairs_path.exists() else {}),
            "cmc": [],
            "covariates": [],
            "sensitivity": [],
        }

    def prepare_enroll(self, photos, gallery, *options):
        gallery.unlink(missing_ok=True)
        return [*EDGEFACE_COMMAND, "enroll", photos, "--gallery", gallery, "--pack", self.pack, *options], []

    def copy_gallery(self):
        """Return the path of a new copy of the enrolled gallery, since a search writes to it."""
        if not (base_gallery := self.work_directory / f"{self.pack_name}.db").exists():
            subprocess.run(self.prepare_enroll(self.photos_directory, base_gallery)[0], capture_output=True)
        return shutil.copy(base_gallery, self.work_directory / "scratch.db")

    def build_command(self, *arguments):
        return [*EDGEFACE_COMMAND, *arguments, "--gallery", self.copy_gallery()]

    def build_python_command(self, function_name, source):
        return [
            sys.executable,
            "-c",
            f"import edgeface, sys; edgeface.{function_name}(*sys.argv[1:])",
            source,
            self.copy_gallery(),
        ]

    def prepare_replay(self, clips, *options):
        return self.build_command("replay", *clips, *options), clips

    def prepare_catch_up(self, event_count):
        command, gallery = [sys.executable, SCRIPT_DIRECTORY / "catch_up.py"], self.copy_gallery()
        subprocess.run([*command, "fill", gallery, str(event_count), self.photos[0]], check=True, capture_output=True)
        return [*command, "fetch", gallery, event_count], []

    def make_resized_clips(self, resolution, codec, repeat_count=6):
        """Return a clip for each core that repeats the first clip's first 150 frames at `resolution`."""
        images = synthetic_clips.iter_first_frames(self.clips[0], 150)
        return self.make_looped_clips(
            f"{resolution}-{codec}",
            repeat_count,
            partial(synthetic_clips.encode_clip, images=images, size=RESOLUTIONS[resolution], codec=codec),
        )

    def make_synthetic_clips(self, face_count, seconds, codec="h264"):
        """Return a 1080p clip for each core that lasts `seconds` and shows `face_count` faces."""
        loop_seconds = 10 if "10 s" in codec else 2
        encode = partial(
            synthetic_clips.encode_clip,
            images=synthetic_clips.generate_frames(face_count, 30 * loop_seconds),
            size=RESOLUTIONS["1080p"],
            codec=codec,
        )
        return self.make_looped_clips(f"street-{face_count}-{codec}", seconds // loop_seconds, encode)

    def duplicate_clip(self, path):
        """Return enough copies of a short clip that start-up does not dominate the time."""
        return [shutil.copy(path, self.work_directory / f"{index}-{path.name}") for index in range(5 * count_cores())]

    def clear_directory(self, name):
        """Delete the work directory's subdirectory `name`, and return its path."""
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return self.work_directory / name

    def make_sparse_clip(self, seconds):
        """Return a list of one 360p clip that is black except for the first six seconds of each minute."""
        images = islice(
            chain(synthetic_clips.iter_first_frames(self.clips[0], 180), repeat(np.zeros((9, 16, 3), np.uint8))), 1800
        )
        return self.make_looped_clips(
            "360p", seconds // 60, partial(synthetic_clips.encode_clip, images=images, size=(640, 360)), copy_count=1
        )

    def make_looped_clips(self, name, repeat_count, encode, copy_count=None):
        """Return `copy_count` cached clips, by default one for each core, that repeat the clip that `encode` writes."""
        paths = [
            self.work_directory / f"{name}-{repeat_count}-{index}.mp4" for index in range(copy_count or count_cores())
        ]
        if not (base_clip := self.work_directory / f"{name}.mp4").exists():
            encode(base_clip.with_suffix(".part.mp4")).rename(base_clip)
        for path in paths:
            if not path.exists():
                synthetic_clips.repeat_clip(path.with_suffix(".part.mp4"), base_clip, repeat_count).rename(path)
        return paths


def count_frames(clip):
    with av.open(str(clip)) as container:
        return container.streams.video[0].frames or sum(packet.size > 0 for packet in container.demux(video=0))


def main(
    clips: Path,
    photos: Path,
    work: Annotated[Path, typer.Option()],
    pack: Annotated[list[str], typer.Option()] = ["sface"],  # noqa: B006
    only: Annotated[str, typer.Option(help="A regular expression for the jobs' names.")] = "",
    faces: Path | None = None,
    videos: Path | None = None,
):
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    print("| Job | Pack | Seconds | Frames/s | Cores busy | Memory, MB |\n|---|---|---|---|---|---|")
    for pack_name in pack:
        for name, prepare_job in BenchmarkSuite(clips, photos, faces, videos, work.absolute(), pack_name):
            if re.search(only, name):
                command, input_clips = prepare_job()
                status, metrics = measure_command(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                seconds, busy_cores, peak_mb = metrics.values()
                frame_rate = round(sum(map(count_frames, input_clips)) / seconds) or ""
                error_suffix = f" (exit status {status})" if status else ""
                print(
                    f"| {name}{error_suffix} | {pack_name} | {seconds} | {frame_rate} | {busy_cores} | {peak_mb} |",
                    flush=True,
                )
    if re.search(only, "Search"):
        subprocess.run([sys.executable, SCRIPT_DIRECTORY / "search.py"], check=True)


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
