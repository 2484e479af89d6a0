"""Open-set recognition decisions from face samples. This package does no I/O."""
