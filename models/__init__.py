"""The built-in packs' manifests and calibrations, installed as `edgeface.models`."""
