"""Measure the console's latency with many sightings stored.

    uv run benchmarks/console.py [--sightings 100000] [--people 1000]

This creates a synthetic gallery in a temporary directory, with one queue entry for each sighting. Nearly all await
review and are about to be erased, which is the worst case for every list. The latest 500 have five crops each.
The console runs as the command, in its own process. Two latencies are measured, the second in headless Chromium:

- each page, from the request to the last byte of its HTML, and from navigation to the browser's load event;
- a new candidate, from before it is stored until its row appears on the open page.

The browser and gallery helpers are those of the tests.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from selenium.webdriver.common.by import By
from support.console_clients import (
    PASSWORD,
    create_http_client,
    create_synthetic_gallery,
    generate_noise_jpeg,
    log_in,
    log_in_with_browser,
    record_sighting,
    start_chromium,
)
from support.loopback_cameras import find_free_port, is_port_open, start_process, wait_until

from edgeface.api.console import add_operator
from edgeface.storage import audit
from edgeface.storage.database import Gallery

REPEAT_COUNT = 9
PAGES = (
    "/",
    "/?show=all&page=2000",
    "/?show=all&person=son+7&source=door&since=2020-01-01",
    "/?show=confirmed",
    "/entries/{last}",
    "/gallery?q=7",
    "/cameras",
    "/retention",
    "/audit",
)


def populate_gallery(path, sighting_count, person_count):
    """Create the gallery with its sightings and audit records, and return the people's names."""
    names = [f"Person {index}" for index in range(person_count)]
    create_synthetic_gallery(path, names)
    add_operator("ada", PASSWORD, path, role="administrator")
    crops = [generate_noise_jpeg(seed) for seed in range(5)]
    with closing(Gallery(path)) as gallery, gallery.transaction("IMMEDIATE") as db:
        for index in range(sighting_count):
            record_sighting(
                gallery, index, names[index % person_count], crops=crops if sighting_count - index <= 500 else []
            )
            audit.append_record(gallery, "search", sources=["door"])
        db.execute(
            "UPDATE entries SET state = 'new', pictures = max(pictures, 1), kept_since = date('now', '-25 days')"
        )
    return names


def measure_latencies(url, gallery_path, names, sighting_count):
    """Print the latency of each page and of a new candidate, in milliseconds."""
    with create_http_client(url) as http_client, start_chromium() as browser:
        log_in(http_client, "ada")
        log_in_with_browser(browser, url, "ada")
        print(f"{'milliseconds: median (worst)':56}{'HTML':>12}{'in Chromium':>14}")
        for page in (page.format(last=sighting_count) for page in PAGES):
            response_times_ms, load_times_ms = [], []
            for _ in range(REPEAT_COUNT):
                start_time = time.perf_counter()
                http_client.get(page).raise_for_status()
                response_times_ms.append(1000 * (time.perf_counter() - start_time))
            for _ in range(REPEAT_COUNT):
                browser.get(url + page)
                load_times_ms.append(
                    browser.execute_script("return performance.getEntriesByType('navigation')[0].duration")
                )
                time.sleep(0.5)  # Simulate a user's think time, during which the page becomes idle.
            browser.get("about:blank")
            print(f"{page:56}{format_median_and_max(response_times_ms):>12}{format_median_and_max(load_times_ms):>14}")
        browser.get(url)
        delays_ms = []
        with closing(Gallery(gallery_path)) as gallery:
            for entry_id in range(sighting_count + 1, sighting_count + 1 + REPEAT_COUNT):
                time.sleep(0.7 + 0.017 * (entry_id - sighting_count))  # Vary the phase against the server's polling.
                start_time = time.perf_counter()
                record_sighting(gallery, entry_id, names[0])
                wait_until(
                    lambda entry_id=entry_id: browser.find_elements(By.CSS_SELECTOR, f"li[data-key='{entry_id}']")
                )
                delays_ms.append(1000 * (time.perf_counter() - start_time))
        print(f"{'a new candidate shows':56}{'':12}{format_median_and_max(delays_ms):>14}")


def format_median_and_max(values):
    return f"{statistics.median(values):.0f} ({max(values):.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sightings", type=int, default=100_000)
    parser.add_argument("--people", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        gallery_path, port = Path(directory, "gallery.db"), find_free_port()
        names = populate_gallery(gallery_path, args.sightings, args.people)
        command = [sys.executable, "-m", "edgeface", "console", "--gallery", gallery_path, "--port", port]
        with start_process([*command, "--listen", f"ipc://{directory}/events"], stderr=subprocess.DEVNULL):
            wait_until(lambda: is_port_open(port))
            measure_latencies(f"http://127.0.0.1:{port}", gallery_path, names, args.sightings)


if __name__ == "__main__":
    main()
