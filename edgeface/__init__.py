"""Open-set face search for body-worn camera video. It offers candidates for a person to review."""

import lazy_loader

__version__ = "0.4.0.dev0"

# The names in __init__.pyi are imported on first use, because a subscriber, a worker and `--help` each need only a few.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
