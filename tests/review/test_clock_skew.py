"""Tests of retention on a device whose system clock was wrong when a candidate was stored."""

import time

import pytest
from support.database import execute_sql

import edgeface

DAYS_AGO_SQL = "strftime('%Y-%m-%dT%H:%M:%SZ', 'now', '-{} days')"


@pytest.fixture
def gallery_with_entry(gallery, clips):
    edgeface.replay(clips / "both.mp4", gallery)
    return gallery


def test_forward_clock_step_does_not_shorten_retention(gallery_with_entry):
    execute_sql(gallery_with_entry, f"UPDATE entries SET kept_since = {DAYS_AGO_SQL.format(60)}")
    execute_sql(gallery_with_entry, "UPDATE clock_readings SET booted = booted - 60 * 86400")
    assert [edgeface.purge(gallery_with_entry), edgeface.purge(gallery_with_entry)] == [0, 0]
    assert execute_sql(
        gallery_with_entry, "SELECT abs(strftime('%s', kept_since) - ?) < 120 FROM entries", time.time()
    ) == [(1,)]
    execute_sql(gallery_with_entry, f"UPDATE entries SET kept_since = {DAYS_AGO_SQL.format(31)}")
    assert edgeface.purge(gallery_with_entry) == 1


def test_retention_restarts_after_reboot_if_clock_was_behind_latest_gallery_time(gallery, clips):
    execute_sql(gallery, "UPDATE gallery SET latest_time = '2999-01-01T00:00:00Z'")
    edgeface.replay(clips / "both.mp4", gallery)
    assert execute_sql(gallery, "SELECT behind FROM clock_readings") == [("2999-01-01T00:00:00Z",)]
    execute_sql(gallery, f"UPDATE clock_readings SET boot = 'an earlier one', behind = {DAYS_AGO_SQL.format(1)}")
    execute_sql(gallery, f"UPDATE entries SET kept_since = {DAYS_AGO_SQL.format(60)}")
    assert edgeface.purge(gallery) == 0
    execute_sql(gallery, f"UPDATE entries SET kept_since = {DAYS_AGO_SQL.format(31)}")
    assert edgeface.purge(gallery) == 1


def test_latest_gallery_time_in_the_future_does_not_prevent_purge(gallery, clips):
    execute_sql(gallery, "UPDATE gallery SET latest_time = '2999-01-01T00:00:00Z'")
    edgeface.replay(clips / "both.mp4", gallery)
    execute_sql(gallery, f"UPDATE entries SET kept_since = {DAYS_AGO_SQL.format(31)}")
    assert edgeface.purge(gallery) == 1
