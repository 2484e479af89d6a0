"""Measure whether enrolment uses every core, and whether its duration is linear in the number of photos.

    uv run benchmarks/enrollment.py FACES [--sizes 1000 10000] [--pack P]

FACES has a directory of photos for each person. If it has too few, photos are reused under the same name, one pixel
narrower each time, so that each is a distinct file. Each size is one `edgeface enroll` into a new gallery.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from edgeface.gallery.enrollment import list_labeled_files
from edgeface.gallery.people import list_people
from edgeface.media.images import encode_jpeg, read_photo
from edgeface.storage.database import Gallery


def write_photos(files, photo_count, directory):
    """Write `photo_count` distinct photos, cycling through the (person, path) pairs in `files`."""
    for index, (person, path) in enumerate(islice(cycle(files), photo_count)):
        (directory / person).mkdir(parents=True, exist_ok=True)
        (directory / person / f"{index}.jpg").write_bytes(encode_jpeg(read_photo(path)[:, index // len(files) :]))


def measure_enrollment(files, photo_count, pack):
    """Return the metrics of enrolling `photo_count` photos into a new gallery."""
    with tempfile.TemporaryDirectory() as directory:
        photos_directory, gallery = Path(directory, "photos"), Path(directory, "gallery.db")
        write_photos(files, photo_count, photos_directory)
        command = [
            Path(__file__).with_name("command.py"),
            "enroll",
            photos_directory,
            "--gallery",
            gallery,
            "--pack",
            pack,
        ]
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        if not gallery.exists():  # The exit status is no guide, since a single rejected photo makes it non-zero.
            raise SystemExit(result.stderr)
        stored_count = sum(len(person.photos) for person in list_people(Gallery(gallery)))
        metrics = json.loads(result.stdout.splitlines()[-1])
        return {
            "photos": photo_count,
            "stored": stored_count,
            **metrics,
            "gallery_mb": round(gallery.stat().st_size / 1e6, 1),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()
    files, baseline_seconds = list_labeled_files(args.faces)[0], None
    for photo_count in args.sizes:
        metrics = measure_enrollment(files, photo_count, args.pack)
        baseline_seconds = baseline_seconds or metrics["seconds"]
        print(json.dumps({**metrics, "times_the_first": round(metrics["seconds"] / baseline_seconds, 2)}), flush=True)


if __name__ == "__main__":
    main()
