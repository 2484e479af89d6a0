"""Validation and normalisation of user-supplied text: names, notes and enrolment terms."""

import re
import unicodedata
from dataclasses import asdict, dataclass
from datetime import date, datetime, timezone

from edgeface.common.errors import InputError, UsageError

MAX_NAME_LENGTH = 255  # Both limits are in characters.
MAX_NOTE_LENGTH = 2000


@dataclass(frozen=True)
class Terms:
    """A person's enrolment terms: the reason, the source of the photos, the expiry and the case.

    In an update, None keeps the current value and an empty string clears it.
    """

    reason: str | None = None
    source: str | None = None
    expires: str | None = None  # ISO 8601 in UTC, which sorts chronologically as text.
    case: str | None = None

    def differing_from(self, current: "Terms") -> dict[str, str]:
        """Return the fields that are not None and would change `current`, keyed by field name."""
        current_values = asdict(current)
        return {
            name: value
            for name, value in asdict(self).items()
            if value is not None and value != (current_values[name] or "")
        }


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC form, without surrounding whitespace."""
    return unicodedata.normalize("NFC", name).strip()


def validate_name(name: str) -> str:
    """Return the normalised `name`. Raise InputError if it is empty, too long or has invalid characters."""
    name = normalize_name(name)
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"the person's name has {len(name)} characters, and the limit is {MAX_NAME_LENGTH}")
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError("the person's name is empty, or has control characters or invalid bytes")
    return name


def fold_text(text: str) -> str:
    """Return `text` case-folded and without accents."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold())


def make_comparison_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing, punctuation or accents."""
    return (
        "".join(character for character in fold_text(name) if unicodedata.category(character)[0] not in "PZC") or name
    )


def contains_name(text: str, name: str) -> bool:
    """Return whether `text` contains `name`, ignoring case, spacing, punctuation and accents.

    Only whole words match: "Al" is not in "also".
    """
    key = make_comparison_key(name)
    # Scripts without letter case often have no spaces between words, so they need no word boundary.
    start_boundary, end_boundary = (r"(?<![^\W_])" * key[0].islower(), r"(?![^\W_])" * key[-1].islower())
    return bool(re.search(start_boundary + r"[\W_]*".join(map(re.escape, key)) + end_boundary, fold_text(text)))


def escape_invalid_bytes(text: str) -> str:
    """Backslash-escape undecodable bytes in `text`. Paths and arguments can contain them, and SQLite rejects them."""
    return text.encode(errors="backslashreplace").decode()


def validate_note(text: str) -> str:
    """Return an operator's `text` in its stored form. Raise UsageError if it exceeds MAX_NOTE_LENGTH."""
    text = escape_invalid_bytes(text.replace("\r\n", "\n").replace("\0", "").strip())
    if len(text) > MAX_NOTE_LENGTH:
        raise UsageError(f"the text has {len(text)} characters, and the limit is {MAX_NOTE_LENGTH}")
    return text


def validate_terms(
    reason: str | None, source: str | None, expires: str | date | None, case: str | None = None
) -> Terms:
    """Return the terms in their stored form. Raise UsageError if a value is too long or `expires` is invalid."""
    for option, text, max_length in (
        ("reason", reason, MAX_NOTE_LENGTH),
        ("source", source, MAX_NOTE_LENGTH),
        ("case", case, MAX_NAME_LENGTH),
    ):
        if text and len(text) > max_length:
            raise UsageError(f"--{option} has {len(text)} characters, and the limit is {max_length}")
    reason, source = (text and escape_invalid_bytes(text.strip()) for text in (reason, source))
    return Terms(
        reason,
        source,
        None if expires is None else _parse_expiry(str(expires).strip()),
        case and normalize_case_name(case),
    )


def normalize_case_name(case: str) -> str:
    """Return `case` in NFC form, with each run of whitespace collapsed to one space."""
    return escape_invalid_bytes(" ".join(normalize_name(case).split()))


def _parse_expiry(text: str) -> str:
    """Convert `text` to an ISO 8601 UTC timestamp, or to an empty string if it is "never"."""
    if text.lower() == "never":
        return ""
    try:
        timestamp = datetime.fromisoformat(text.upper().replace("Z", "+00:00"))
        if timestamp.tzinfo:
            timestamp = timestamp.astimezone(timezone.utc).replace(tzinfo=None)
    except (ValueError, OverflowError):
        raise UsageError(
            f"--expires takes a date (2027-06-30), a time (2027-06-30T18:00Z) or never; not {text!r}"
        ) from None
    return timestamp.isoformat(timespec="seconds") + "Z"
