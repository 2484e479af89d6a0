"""Correction of retention periods that started while the system clock was behind, as on a device with no RTC battery.

Without it, images would appear older than they are once the clock is set, and be erased before they were reviewed.
"""

import time
from pathlib import Path

from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW

_MIN_CLOCK_STEP_SECONDS = 600  # A smaller change is treated as drift.


def start_retention_period(gallery: Gallery, entry_id: int) -> None:
    """Start the entry's retention period now, and store a clock reading that can later reveal a clock error."""
    with gallery.transaction() as db:
        db.execute(f"UPDATE entries SET kept_since = {NOW} WHERE id = ?", [entry_id])
        db.execute(
            "INSERT OR REPLACE INTO clock_readings"
            f" SELECT ?, CASE WHEN latest_time > {NOW} THEN latest_time END, ?, ? FROM gallery",
            [entry_id, *_read_boot_id_and_time()],
        )


def correct_retention_periods(gallery: Gallery) -> None:
    """Move the start of each retention period that is now known to have been read from a clock that was behind.

    Within one boot, the uptime gives the size of the clock step. After a reboot, the only evidence is that the clock
    was behind the gallery's `latest_time`. The size of the error is then unknown, so the period restarts.
    """
    boot_id, boot_time = _read_boot_id_and_time()
    stepped_condition = f"boot = ?1 AND ?2 - booted > {_MIN_CLOCK_STEP_SECONDS}"
    from_clause = f"FROM clock_readings WHERE {stepped_condition} OR behind <= {NOW}"
    if not gallery.select(f"SELECT 1 {from_clause} LIMIT 1", boot_id, boot_time):
        return
    with gallery.transaction("IMMEDIATE") as db:
        for entry_id, step_seconds in gallery.select(
            f"SELECT entry, CASE WHEN {stepped_condition} THEN ?2 - booted END {from_clause}", boot_id, boot_time
        ):
            shifted_start = "strftime('%Y-%m-%dT%H:%M:%SZ', kept_since, ? || ' seconds')"
            db.execute(
                f"UPDATE entries SET kept_since = coalesce({shifted_start}, {NOW}) WHERE id = ?",
                [step_seconds, entry_id],
            )
            db.execute(
                f"UPDATE clock_readings SET behind = CASE WHEN behind > {NOW} THEN behind END, boot = ?, booted = ?"
                " WHERE entry = ?",
                [boot_id, boot_time, entry_id],
            )


def _read_boot_id_and_time() -> tuple[str, float]:
    """Return the Linux boot id, and the boot time as a Unix timestamp according to the current system clock."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return boot_id, time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
