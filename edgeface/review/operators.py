"""Operator accounts for the console. There is no default account: a command must create the first one."""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.common.options import Role
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import make_comparison_key, normalize_name

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 12, 1000
MAX_OPERATOR_NAME_LENGTH = 64
_MIN_DISTINCT_PASSWORD_CHARACTERS = 4
_HASHER = PasswordHasher()  # The default is Argon2id, as RFC 9106 recommends.


@dataclass(frozen=True)
class Operator:
    """An account on the console."""

    name: str
    role: Role
    password_hash: str = field(repr=False)

    @property
    def is_administrator(self) -> bool:
        return self.role == "administrator"


def list_operators(gallery: Gallery) -> list[Operator]:
    return [Operator(*row) for row in gallery.select("SELECT name, role, password_hash FROM operators ORDER BY name")]


def find_operator(gallery: Gallery, name: str) -> Operator | None:
    """Return the operator called `name`, ignoring case, or None. No two operators' names differ only in case."""
    return next(
        (
            operator
            for operator in list_operators(gallery)
            if operator.name.casefold() == normalize_name(name).casefold()
        ),
        None,
    )


def build_operator(name: str, role: Role, password: str) -> Operator:
    """Validate `name` and `password`, and return an Operator that is not stored yet."""
    name = normalize_name(name)
    if not 0 < len(name) <= MAX_OPERATOR_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"an operator's name has 1 to {MAX_OPERATOR_NAME_LENGTH} printable characters")
    return Operator(name, role, _validate_and_hash_password(password, name))


def add_operator(gallery: Gallery, operator: Operator) -> None:
    """Store `operator`. Raise EdgefaceError if an existing operator's name has the same comparison key."""
    with gallery.write_transaction(revision_increment=0) as db:
        # Two spellings of one name would count as two independent reviewers.
        if duplicate := next(
            (
                existing_operator
                for existing_operator in list_operators(gallery)
                if make_comparison_key(existing_operator.name) == make_comparison_key(operator.name)
            ),
            None,
        ):
            raise EdgefaceError(f"{gallery.path}: there is an operator named {duplicate.name!r} already")
        db.execute("INSERT INTO operators VALUES (?, ?, ?)", [operator.name, operator.role, operator.password_hash])
        audit.append_record(gallery, "operator", change="added", operator=operator.name, role=operator.role)


def set_password(gallery: Gallery, name: str, password: str) -> None:
    password_hash = _validate_and_hash_password(password, name)
    with gallery.write_transaction(revision_increment=0) as db:
        name = _resolve_operator_name(gallery, name)
        db.execute("UPDATE operators SET password_hash = ? WHERE name = ?", [password_hash, name])
        audit.append_record(gallery, "operator", change="password", operator=name)


def set_role(gallery: Gallery, name: str, role: Role) -> None:
    with gallery.write_transaction(revision_increment=0) as db:
        name = _resolve_operator_name(gallery, name)
        db.execute("UPDATE operators SET role = ? WHERE name = ?", [role, name])
        audit.append_record(gallery, "operator", change="role", operator=name, role=role)


def remove_operator(gallery: Gallery, name: str) -> None:
    """Delete the account `name`. Its reviews remain, under that name."""
    with gallery.write_transaction(revision_increment=0) as db:
        name = _resolve_operator_name(gallery, name)
        db.execute("DELETE FROM operators WHERE name = ?", [name])
        audit.append_record(gallery, "operator", change="removed", operator=name)


def verify_password(operator: Operator | None, password: str) -> bool:
    """Return whether `password` is that of `operator`. None takes equally long, so timing reveals no account names."""
    with suppress(VerificationError, InvalidHashError):
        return _HASHER.verify(
            operator.password_hash if operator else _get_dummy_hash(), _encode_password(password)
        ) and bool(operator)
    return False


def _resolve_operator_name(gallery: Gallery, name: str) -> str:
    """Return the stored spelling of `name`. Raise EdgefaceError if there is no such operator."""
    if not (operator := find_operator(gallery, name)):
        raise EdgefaceError(f"{gallery.path}: there is no operator named {name!r}")
    return operator.name


def _validate_and_hash_password(password: str, name: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise UsageError(
            f"a password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters, not {len(password)}"
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in password):
        raise UsageError("the password has control characters or invalid bytes, which a browser could not send")
    if len(set(password)) < _MIN_DISTINCT_PASSWORD_CHARACTERS or make_comparison_key(password) == make_comparison_key(
        name
    ):
        raise UsageError("that password is too easy to guess")
    return _HASHER.hash(_encode_password(password))


def _encode_password(password: str) -> bytes:
    """Encode `password` as UTF-8 in NFC form, because a terminal and a browser may send an accent differently."""
    return unicodedata.normalize("NFC", password).encode(errors="replace")


@cache
def _get_dummy_hash() -> str:
    return _HASHER.hash("")
