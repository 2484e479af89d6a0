"""Scheduling of live cameras: the live policy, settings, reloads and monitoring."""
