"""Optimistic concurrency control: detecting what has changed since a page was rendered.

A page embeds a digest of each watched value that it displays, and sends the digests with its forms and live refreshes.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from edgeface.common.errors import EdgefaceError


@dataclass(frozen=True)
class WatchedValue:
    """A value that a page displays, and that may change while the page is open."""

    value: object
    change_message: str  # This is displayed to an operator whose page was rendered with a different value.


PageState = Mapping[str, WatchedValue]


def compute_digests(page_state: PageState) -> str:
    """Return the space-separated digests of the values in `page_state`, for embedding in a page."""
    return " ".join(_compute_digest(name, watched_value.value) for name, watched_value in page_state.items())


def was_displayed(client_digests: str, name: str, value: object) -> bool:
    """Return whether the page that sent `client_digests` displayed `value` for `name`."""
    return _compute_digest(name, value) in client_digests.split()


def describe_changes(client_digests: str, page_state: PageState) -> list[str]:
    """Return the change message of each value in `page_state` that does not match `client_digests`."""
    return [
        watched_value.change_message
        for name, watched_value in page_state.items()
        if not was_displayed(client_digests, name, watched_value.value)
    ]


def reject_if_stale(client_digests: str, page_state: PageState) -> None:
    """Raise `EdgefaceError` if a value in `page_state` does not match `client_digests`.

    Call this inside the transaction that applies the form.
    """
    if changes := describe_changes(client_digests, page_state):
        raise EdgefaceError(
            f"nothing was done, because things have changed since you opened this page. {' '.join(changes)}"
            " Check the page and try again"
        )


def _compute_digest(name: str, value: object) -> str:
    return f"{name}:{hashlib.sha256(ascii(value).encode()).hexdigest()[:12]}"
