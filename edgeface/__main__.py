"""Entry point for `python -m edgeface`."""

from edgeface.cli import main

main()
