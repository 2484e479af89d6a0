"""Utilities that every layer may import: errors, array types, checksums, text, time zones and child processes."""
