"""Login sessions and login rate limiting. Both are held in memory, so a stolen gallery file contains no session."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Literal

from edgeface.common.errors import EdgefaceError
from edgeface.review import operators
from edgeface.review.operators import Operator
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import Terms, normalize_name

SESSION_LIFETIME_SECONDS = 12 * 3600  # A session covers a long shift.
LOCKOUT_WINDOW_SECONDS = 15 * 60  # A failed login counts towards a lockout for this long.
MAX_FAILURES_PER_NAME, MAX_FAILURES_PER_ADDRESS = 5, 30


class LockedOutError(EdgefaceError):
    """Too many logins have failed for a name or a client address."""


@dataclass(frozen=True)
class Notice:
    """A flash message, displayed at the top of the next page."""

    text: str
    kind: Literal["done", "warning", "error"] = "done"
    link: tuple[str, str] | None = None  # A link is a (text, URL) pair.
    reviewed_entry_id: int | None = None  # This is set if the notice acknowledges a verdict on that entry.


@dataclass
class FaceChoice:
    """An uploaded group photo, in which the operator has yet to choose the face of the person `name`."""

    name: str
    terms: Terms
    filename: str
    content: bytes
    face_jpegs: list[bytes]  # The faces are ordered from left to right.
    person_id: str | None = None  # The uid of the person `name`, once they are enrolled.


@dataclass
class Session:
    """One operator's login in one browser."""

    operator: Operator  # This is a snapshot taken at login.
    expiry_time: float  # The unit is seconds since the Unix epoch.
    token: str = field(default_factory=secrets.token_urlsafe)  # The session cookie holds this token.
    csrf_token: str = field(default_factory=secrets.token_urlsafe)  # Every POST form must include this token.
    notices: list[Notice] = field(default_factory=list)  # The next page displays and clears these.
    time_zone: tzinfo | None = None  # The operator can choose the time zone of displayed recording times.
    face_choices: dict[str, FaceChoice] = field(default_factory=dict)  # The keys are random ids.

    def load_current_operator(self, gallery: Gallery) -> Operator | None:
        """Reload the operator. Return None if the session has expired, or they were removed or have a new password."""
        operator = operators.find_operator(gallery, self.operator.name)
        return (
            operator
            if operator and operator.password_hash == self.operator.password_hash and time.time() < self.expiry_time
            else None
        )


class SessionStore:
    """Holds the active sessions, and the recent login failures that rate-limit password guessing."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._failure_times: dict[object, list[float]] = {}
        # Logins are serialised so that concurrent requests get no extra attempts and use no extra Argon2 memory.
        self._login_lock = threading.Lock()

    def get_session(self, token: str | None) -> Session | None:
        return self._sessions.get(token or "")

    def start_session(self, gallery: Gallery, name: str, password: str, client_address: str) -> Session | None:
        """Authenticate an operator and return a new session, or None if `name` or `password` is wrong.

        Raise `LockedOutError` after too many failures. Unknown names are locked out in the same way as real ones.
        """
        name = normalize_name(name)[: operators.MAX_OPERATOR_NAME_LENGTH + 1]
        operator = operators.find_operator(gallery, name)
        account_key = (name.casefold(), operator and operator.password_hash)  # A new password clears a lockout.
        gallery.operator = operator.name if operator else None
        with self._login_lock:
            self._prune_expired()
            name_failures = self._failure_times.get(account_key, [])
            address_failures = self._failure_times.get(client_address, [])
            if len(name_failures) >= MAX_FAILURES_PER_NAME or len(address_failures) >= MAX_FAILURES_PER_ADDRESS:
                raise LockedOutError(f"too many failed logins; try again in {LOCKOUT_WINDOW_SECONDS // 60} minutes")
            if is_authenticated := operators.verify_password(operator, password):
                self._failure_times.pop(account_key, None)
            else:
                now = time.monotonic()
                self._failure_times |= {account_key: [*name_failures, now], client_address: [*address_failures, now]}
        if operator and is_authenticated:
            audit.try_append_record(gallery, "login", address=client_address)
            session = Session(operator, time.time() + SESSION_LIFETIME_SECONDS)
            self._sessions[session.token] = session
            return session
        if operator and len(name_failures) + 1 == MAX_FAILURES_PER_NAME:
            audit.try_append_record(gallery, "lockout", address=client_address)
        return None

    def end_session(self, token: str | None) -> None:
        if session := self._sessions.pop(token or "", None):
            session.expiry_time = 0  # Open event streams still reference the session, and stop when it expires.

    def _prune_expired(self) -> None:
        """Drop expired sessions, and login failures that are older than the lockout window."""
        cutoff_time = time.monotonic() - LOCKOUT_WINDOW_SECONDS
        recent_failures = {
            key: [timestamp for timestamp in timestamps if timestamp > cutoff_time]
            for key, timestamps in self._failure_times.items()
        }
        self._failure_times = {key: timestamps for key, timestamps in recent_failures.items() if timestamps}
        for session in list(self._sessions.values()):
            if session.expiry_time < time.time():
                self.end_session(session.token)
