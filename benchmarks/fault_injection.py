"""Inject random faults into `edgeface run` and a subscriber, on RTSP cameras from a local mediamtx, and print JSON.

    uv run benchmarks/fault_injection.py [--count 100] [--seed 0] [--disk DIRECTORY]

DIRECTORY is a small, empty file system, such as a tmpfs of 100 MB. It holds the gallery, and one fault fills it.
"""

import json
import random
import shutil
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import typer
from command import EDGEFACE_COMMAND
from live_environment import LiveEnvironment, compute_percentiles, is_alive
from support.loopback_cameras import start_process, wait_until

import edgeface

# Each name is a method of `FaultInjector`, and a key in the output.
FAULTS = ("worker", "service", "camera", "subscriber", "reload", "bad_reload", "add_or_remove", "lock", "restore")


class FaultInjector:
    """A service on two cameras that show an enrolled face every three seconds, with a method for each fault."""

    def __init__(self, stack, seed, disk):
        self.rng, self.environment, self.disk = random.Random(seed), LiveEnvironment(stack, None, disk), disk
        clip = self.environment.write_appearance_clip((480, 270), 30, 60)
        self.event_log = self.environment.directory / "heard.jsonl"
        names = ("cam0", "cam1", "reloaded", "added")
        self.cameras = [stack.enter_context(self.environment.server.create_camera(name, clip)) for name in names]
        self.service_stack, self.subscriber_stack = stack.enter_context(ExitStack()), stack.enter_context(ExitStack())
        self.stored_keys = set()
        self.reconnect_delays = []
        self.orphan_count = 0
        self.has_third_camera = False
        self.start_subscriber()
        self.process = self.service_stack.enter_context(self.environment.start_service(2))

    def start_subscriber(self):
        command = [*EDGEFACE_COMMAND, "listen", self.environment.endpoint, "--resume", self.event_log]
        self.subscriber_stack.enter_context(start_process(command, stderr=subprocess.DEVNULL))

    def read_received_keys(self):
        """Return the key of each candidate or withdrawal in the complete lines of the subscriber's log."""
        lines = self.event_log.read_text().rpartition("\n")[0].splitlines() if self.event_log.exists() else []
        return [
            get_event_key(message)
            for message in map(json.loads, lines)
            if message.get("decision") in ("candidate", "withdrawn")
        ]

    def update_stored_keys(self):
        """Add the key of every event that is now in the gallery to `stored_keys`."""
        with closing(sqlite3.connect(self.environment.gallery, timeout=60)) as db:
            self.stored_keys |= {
                get_event_key(json.loads(event)) for (event,) in db.execute("SELECT event FROM sightings")
            }

    def wait_for_cameras(self):
        def are_cameras_started():
            states = {
                status.source: status.state
                for status in self.environment.event_collector.wait_for_message(state="heartbeat").sources
            }
            return states["cam0"] == states["cam1"] == "started"

        wait_until(are_cameras_started, 120)  # A worker that reaches its restart limit backs off for a minute.

    def worker(self):
        """Kill a random child process of the service."""
        with suppress(psutil.NoSuchProcess, IndexError):
            self.rng.choice(self.process.children()).kill()

    def service(self):
        """Kill and restart the service."""
        self.stop_service(self.process.kill)
        self.process, self.has_third_camera = self.service_stack.enter_context(self.environment.start_service(2)), False

    def stop_service(self, send_signal):
        """Stop the service by calling `send_signal`, and count its descendants that are still alive 2 s later."""
        descendants = self.process.children(recursive=True)
        send_signal()
        wait_until(lambda: not is_alive(self.process))
        self.service_stack.close()
        self.orphan_count += sum(map(is_alive, psutil.wait_procs(descendants, 2)[1]))

    def camera(self):
        """Disconnect a camera for up to 3 s, and record how long the service takes to reconnect."""
        (camera := self.cameras[camera_index := self.rng.randrange(2)]).stop()
        time.sleep(self.rng.uniform(0.1, 3))
        start_index, restart_time, _ = len(self.environment.event_collector.received), time.monotonic(), camera.start()
        wait_until(
            lambda: self.environment.event_collector.find_messages(
                start_index, source=f"cam{camera_index}", state="started"
            ),
            120,
        )
        self.reconnect_delays.append(time.monotonic() - restart_time)

    def subscriber(self):
        """Kill the subscriber, and restart it within 2 s."""
        self.subscriber_stack.close()
        time.sleep(self.rng.uniform(0, 2))
        self.start_subscriber()

    def reload(self):
        """Add or remove a third camera in the configuration file, and send SIGHUP."""
        self.has_third_camera = not self.has_third_camera
        self.environment.write_config("cam0", "cam1", *["reloaded"] * self.has_third_camera)
        self.process.send_signal(signal.SIGHUP)

    def bad_reload(self):
        """Write invalid TOML to the configuration file, and send SIGHUP."""
        (self.environment.directory / "live.toml").write_text("[[camera")
        self.process.send_signal(signal.SIGHUP)

    def add_or_remove(self):
        """Add a camera to the gallery, or remove it if it is there."""
        if edgeface.list_cameras(self.environment.gallery):
            edgeface.remove_camera("added", self.environment.gallery)
        else:
            edgeface.add_camera("added", self.environment.server.get_url("added"), self.environment.gallery)

    def lock(self):
        """Hold an exclusive lock on the gallery for up to 3 s."""
        with closing(sqlite3.connect(self.environment.gallery, timeout=60)) as db:
            db.execute("BEGIN EXCLUSIVE")
            time.sleep(self.rng.uniform(0.2, 3))

    def full_disk(self):
        """Fill the gallery's file system for up to 3 s."""
        with suppress(OSError), (filler_path := self.disk / "filler").open("wb", 0) as file:
            while file.write(bytes(1 << 16)):
                pass
        time.sleep(self.rng.uniform(0.2, 3))
        filler_path.unlink()

    def restore(self):
        """Restore a backup that is seconds old. Wait for the subscriber first: it could not fetch the lost events."""
        backup_path = self.environment.directory / "backup.db"
        with (
            closing(sqlite3.connect(self.environment.gallery, timeout=60)) as db,
            closing(sqlite3.connect(backup_path)) as backup_db,
        ):
            db.backup(backup_db)
        time.sleep(self.rng.uniform(0.2, 3))
        self.update_stored_keys()
        wait_until(lambda: self.stored_keys <= set(self.read_received_keys()))
        with closing(sqlite3.connect(self.environment.gallery, timeout=60)) as db:
            db.execute("BEGIN EXCLUSIVE")  # The lock ensures that no journal of the old file is left beside the new.
            Path(shutil.copy(backup_path, self.environment.gallery.with_name("restored"))).replace(
                self.environment.gallery
            )


def get_event_key(event):
    """Return a tuple that identifies `event` independently of its `seq`."""
    return event["id"], event["final"], event["utc"]


def main(count: int = 100, seed: int = 0, disk: Path | None = None):
    fault_counts = Counter()
    with ExitStack() as stack:
        injector = FaultInjector(stack, seed, disk)
        for _ in range(count):
            time.sleep(injector.rng.uniform(0, 1))
            fault_counts[fault := injector.rng.choice([*FAULTS, *["full_disk"] * bool(disk)])] += 1
            getattr(injector, fault)()
        injector.wait_for_cameras()
        for camera in injector.cameras:
            camera.stop()
        time.sleep(8)  # Let the last encounters end, and the subscriber catch up.
        injector.stop_service(injector.process.terminate)
        injector.update_stored_keys()
        received_counts = Counter(injector.read_received_keys())
        check_result = subprocess.run(
            [*EDGEFACE_COMMAND, "gallery", "check", "--gallery", injector.environment.gallery], capture_output=True
        )
    final_counts = Counter(encounter_id for encounter_id, is_final, _ in received_counts.elements() if is_final)
    metrics = {
        "faults": fault_counts,
        "stored": len(injector.stored_keys),
        "not_heard": len(injector.stored_keys - received_counts.keys()),
        "heard_twice": sum(delivery_count > 1 for delivery_count in received_counts.values()),
        "tracks_without_one_final": [
            encounter_id for encounter_id in {key[0] for key in received_counts} if final_counts[encounter_id] != 1
        ],
        "gallery_whole": check_result.returncode == 0,
        "left_running": injector.orphan_count,
        "camera_back_seconds": compute_percentiles(injector.reconnect_delays or [0]),
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
