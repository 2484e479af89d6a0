"""The audit record that each search writes when it starts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edgeface import __version__
from edgeface.runtime.search import GallerySearch
from edgeface.storage import audit


def build_audit_details(search: GallerySearch, sources: Iterable[str | Path], is_storing: bool) -> dict[str, Any]:
    """Return the details of the audit record of `search`."""
    return {
        "mode": search.mode,
        "sources": [str(source.absolute()) if isinstance(source, Path) else source for source in sources],
        "pack": search.pack.name,
        "threshold": search.fpir,
        "revision": search.index.state.revision,
        "people": search.index.state.people,
        **({"only": search.person_ids} if search.person_ids else {}),
        "stream": search.stream,
        "storing": is_storing,
        "version": __version__,
    }


def log_search(search: GallerySearch, sources: Iterable[str | Path]) -> None:
    """Write the audit record of a search that stores no sightings. A failure only logs a warning."""
    audit.try_append_record(search.gallery, "search", **build_audit_details(search, sources, is_storing=False))
