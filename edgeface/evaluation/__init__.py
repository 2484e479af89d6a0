"""Error-rate measurement, and calibration and adaptation of a pack to the user's footage."""
