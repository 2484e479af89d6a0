"""The public API, which Python callers and the CLI share. docs/python.md has examples."""
