"""CURVE keys: the server's key pair, and the public keys of authorised subscribers."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

import zmq
from pydantic import BaseModel, Field, ValidationError

from edgeface.common.errors import EdgefaceError, UsageError, describe_error

_Z85Key = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]


class KeyPair(BaseModel):
    """The content of a key file."""

    public: _Z85Key
    secret: _Z85Key = Field(repr=False)
    server: _Z85Key  # The public key of the server for which this pair was issued.


def read_key_pair(path: Path) -> KeyPair:
    """Read a key file that `edgeface keys new` created."""
    try:
        return KeyPair.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, ValidationError) as error:
        raise EdgefaceError(f"{path}: not a key made by `edgeface keys new`: {describe_error(error)}") from None


class Keyring:
    """A private directory that contains `server.key`, and `clients/NAME.public` for each subscriber."""

    def __init__(self, directory: Path) -> None:
        self._server_key_path, self._clients_directory = directory / "server.key", directory / "clients"

    def read_server_key(self) -> KeyPair:
        return read_key_pair(self._server_key_path)

    def read_client_keys(self) -> dict[str, bytes]:
        """Return the public key of each authorised subscriber, by name."""
        keys = {}
        for path in sorted(self._clients_directory.glob("*.public")):
            try:
                keys[path.stem] = path.read_bytes().strip()
            except OSError:  # A key that was revoked concurrently or is unreadable is not authorised.
                continue
        return keys

    def issue_key(self, name: str, output_path: Path) -> None:
        """Authorise a new subscriber. Its secret key is written only to `output_path`."""
        public_key_path = self._get_client_key_path(name)
        if public_key_path.exists():
            raise EdgefaceError(f"{name} has a key already; revoke it first, or choose another name")
        for directory in (self._server_key_path.parent, self._clients_directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._server_key_path.exists():
            _create_key_file(self._server_key_path, _generate_key_pair().model_dump_json())
        key_pair = _generate_key_pair(self.read_server_key().public)
        _create_key_file(output_path, key_pair.model_dump_json())
        _create_key_file(public_key_path, key_pair.public)

    def revoke_key(self, name: str) -> None:
        """Delete the public key of the subscriber `name`."""
        try:
            self._get_client_key_path(name).unlink()
        except FileNotFoundError:
            raise EdgefaceError(f"{self._server_key_path.parent} has no key for {name}") from None

    def _get_client_key_path(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            raise UsageError(f"{name!r}: a key's name has up to 64 letters, digits, dots, dashes and @ signs")
        return self._clients_directory / f"{name}.public"


def _generate_key_pair(server_public_key: str | None = None) -> KeyPair:
    """Return a new client key pair, or a server key pair if `server_public_key` is None."""
    public_key, secret_key = (key.decode() for key in zmq.curve_keypair())
    return KeyPair(public=public_key, secret=secret_key, server=server_public_key or public_key)


def _create_key_file(path: Path, text: str) -> None:
    """Atomically create a file with mode 0600 at `path`. An existing file is never overwritten."""
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temp_file:
            print(text, file=temp_file, flush=True)
            os.fsync(temp_file.fileno())
            os.link(temp_file.name, path)
    except OSError as error:
        raise EdgefaceError(f"{path}: cannot write the key: {describe_error(error)}") from error
