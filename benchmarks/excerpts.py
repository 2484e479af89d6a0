"""Measure an excerpt's time to playback, and whether bystanders are recognisable in it. Each command prints JSON.

    uv run benchmarks/excerpts.py start WORK
    uv run benchmarks/excerpts.py bystanders CLIPS PHOTOS EVERYONE WORK

`start` generates and searches an hour of 1080p (3.6 GB) with six sightings in its last minute, and opens each entry's
page in Chromium. `bystanders` searches CLIPS for the people in PHOTOS, writes their reports, and then searches the
excerpts for the people in EVERYONE, a directory that also includes the strangers in those clips.
"""

import json
import shutil
import time
from contextlib import closing
from pathlib import Path

import synthetic_clips
import typer
from support.console_clients import add_test_operators, log_in_with_browser, start_chromium, start_console
from support.loopback_cameras import wait_until

import edgeface
from edgeface.demo import load_portraits
from edgeface.media.images import encode_jpeg
from edgeface.review import entries
from edgeface.storage.database import Gallery

IS_PLAYING_JS = "const video = document.querySelector('video'); video.scrollIntoView(); return video.currentTime > 0"
app = typer.Typer(help=__doc__, rich_markup_mode=None, add_completion=False)


def load_all_entries(gallery):
    with closing(Gallery(gallery)) as store:
        return entries.load_entries(store, entries.select_entry_ids(store, entries.EntryFilter("all"), "")[0])


@app.command()
def start(work: Path):
    """Measure the seconds from requesting an entry's page until its excerpt plays, on a newly started console."""
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (gallery := work / "hour.db").exists():
        empty_clip, face_clip = (
            synthetic_clips.encode_clip(
                work / f"{face_count}.mp4", synthetic_clips.generate_frames(face_count, 60), (1920, 1080)
            )
            for face_count in (0, 2)
        )
        clip = synthetic_clips.repeat_clip(work / "hour.mp4", empty_clip, 1770, *[(face_clip, 3), (empty_clip, 2)] * 6)
        (photo := work / "Grace Hopper.jpg").write_bytes(encode_jpeg(load_portraits()[0]))
        edgeface.enroll(photo, gallery)
        edgeface.replay(clip, add_test_operators(gallery))
    latencies = []
    with start_chromium() as browser, start_console(gallery) as url:
        log_in_with_browser(browser, url, "ben")
        for entry in load_all_entries(gallery):
            start_time = time.monotonic()
            browser.get(f"{url}entries/{entry.id}")
            wait_until(lambda: browser.execute_script(IS_PLAYING_JS))
            latencies.append(round(time.monotonic() - start_time, 2))
    print(json.dumps({"seconds": latencies}))


@app.command()
def bystanders(clips: Path, photos: Path, everyone: Path, work: Path):
    """List the people that a thorough search at --fpir 0.05 matches in a report's excerpts."""
    shutil.rmtree(report_directory := work / "report", ignore_errors=True)
    watchlist_gallery, full_gallery = work / "watchlist.db", work / "everyone.db"
    edgeface.enroll(photos, watchlist_gallery, case="all")
    edgeface.enroll(everyone, full_gallery)
    edgeface.replay(clips, watchlist_gallery)
    start_time = time.monotonic()
    edgeface.report(report_directory, watchlist_gallery, case="all")
    seconds = time.monotonic() - start_time
    candidate_by_excerpt = {f"entry-{entry.id}": entry.person for entry in load_all_entries(watchlist_gallery)}
    events = [
        event
        for event in edgeface.replay(report_directory / "excerpts", full_gallery, fpir=0.05, thorough=True).events
        if event.final
    ]
    matches = {(Path(event.source).stem, event.candidates[0].person) for event in events if event.candidates}
    metrics = {
        "excerpts": len(list(report_directory.glob("excerpts/*"))),
        "seconds": round(seconds, 1),
        "candidate_found_again": sum(candidate_by_excerpt[excerpt] == person for excerpt, person in matches),
        "others_named": sorted(
            (excerpt, person) for excerpt, person in matches if candidate_by_excerpt[excerpt] != person
        ),
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    app()
