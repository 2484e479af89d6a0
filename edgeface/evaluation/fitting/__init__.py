"""Calibration and domain adaptation of a pack."""
