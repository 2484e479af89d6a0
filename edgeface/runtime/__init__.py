"""The search runtime: worker processes, their supervisor, and event delivery."""
