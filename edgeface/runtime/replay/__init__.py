"""Scheduling of recorded clips: the replay policy, chunking and checkpoints."""
