"""Print the frames per second of `edgeface replay` for each number of cores, device and decoder. Start-up is included.

    uv run benchmarks/scaling.py CLIPS --gallery G
    uv run benchmarks/scaling.py CLIPS --gallery G --devices cpu cuda --decoders cpu nvdec --cores 1 4 16

Each run searches `--clips-per-core` clips for each core, and repeats the clips if there are too few, so that all runs
take about equally long. The gallery is copied first, and is not changed.
"""

import argparse
import os
import re
import shutil
import tempfile
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

from command import EDGEFACE_COMMAND, measure_command

from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths


def measure_replay(clips, gallery, core_ids, options):
    """Return the metrics of one replay of `clips` that is confined to `core_ids`."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as output:
        copies = [shutil.copyfile(clip, Path(directory, f"{index}-{clip.name}")) for index, clip in enumerate(clips)]
        command = [*EDGEFACE_COMMAND, "replay", *copies, "--gallery", shutil.copy(gallery, directory), *options]
        status, metrics = measure_command(command, stdout=output, preexec_fn=partial(os.sched_setaffinity, 0, core_ids))
        if status:
            raise SystemExit(f"replay {' '.join(options)} exited with status {status}")
        output.seek(0)
        frame_count = int(re.findall(r"([\d,]+)\s+frames in", output.read())[-1].replace(",", ""))
    return {**metrics, "frame_rate": frame_count / metrics["seconds"]}


def main():
    core_ids = sorted(os.sched_getaffinity(0))
    default_counts = sorted({len(core_ids), *(2**power for power in range(len(core_ids).bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--gallery", type=Path, required=True)
    parser.add_argument("--cores", type=int, nargs="+", default=default_counts)
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--decoders", nargs="+", default=["cpu"])
    parser.add_argument("--clips-per-core", type=int, default=2)
    args = parser.parse_args()
    if max(args.cores) > len(core_ids):
        parser.error(f"--cores must be at most {len(core_ids)}, the number that this process may use")

    clips = expand_paths([args.clips], CLIP_SUFFIXES)[0]
    print("device    decoder  cores  frames/s  cores busy  main process CPU  memory, MB")
    for device, decoder, core_count in product(args.devices, args.decoders, args.cores):
        selected_clips = list(islice(cycle(clips), args.clips_per_core * core_count))
        options = ["--device", device, "--decoder", decoder]
        row = measure_replay(selected_clips, args.gallery, core_ids[:core_count], options)
        print(
            f"{device:<10}{decoder:<8}{core_count:>6}{row['frame_rate']:>10,.0f}{row['cores_busy']:>12.1f}"
            f"{row['main_cpu_fraction']:>18.1%}{row['peak_mb']:>12,}",
            flush=True,
        )


if __name__ == "__main__":
    main()
