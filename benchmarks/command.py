"""Measure one edgeface command's wall time, start-up included, and the memory of all its processes.

    uv run benchmarks/command.py replay CLIPS --gallery G

Memory is the peak of the summed resident set sizes, which counts shared libraries once for each process.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

EDGEFACE_COMMAND = [sys.executable, "-m", "edgeface"]


def measure_command(command, **options):
    """Run `command` with the `Popen` `options`, and return its exit status and a dict of time and memory metrics."""
    start_time, rss_samples, exit_event = time.perf_counter(), [0], threading.Event()
    process = subprocess.Popen([str(argument) for argument in command], **options)

    def sample_memory():
        while not exit_event.wait(0.05 if len(rss_samples) < 40 else 0.5):
            with suppress(psutil.Error):
                main_process = psutil.Process(process.pid)
                rss_samples.append(
                    sum(member.memory_info().rss for member in (main_process, *main_process.children(recursive=True)))
                )

    threading.Thread(target=sample_memory, daemon=True).start()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # A process's CPU times are readable until it is reaped.
    wall_seconds, cpu_times = time.perf_counter() - start_time, psutil.Process(process.pid).cpu_times()
    exit_event.set()
    main_cpu_seconds = cpu_times.user + cpu_times.system
    total_cpu_seconds = main_cpu_seconds + cpu_times.children_user + cpu_times.children_system
    return process.wait(), {
        "seconds": round(wall_seconds, 2),
        "cores_busy": round(total_cpu_seconds / wall_seconds, 2),
        "main_cpu_fraction": round(main_cpu_seconds / total_cpu_seconds, 3),
        "peak_mb": round(max(rss_samples) / 1e6),
    }


if __name__ == "__main__":
    status, metrics = measure_command([*EDGEFACE_COMMAND, *sys.argv[1:]])
    print(json.dumps(metrics))
    raise SystemExit(status)
