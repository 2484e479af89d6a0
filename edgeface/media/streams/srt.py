"""An SRT receiver that uses the system's libsrt, because PyAV's FFmpeg is built without SRT support."""

import ctypes
import socket
import struct
import time
from contextlib import suppress
from functools import cache
from urllib.parse import unquote, urlsplit

from edgeface.common.errors import InputError, SourceOfflineError

_LIBRARY_NAMES = [f"libsrt{variant}.so.{version}" for version in ("1.5", "1.4") for variant in ("", "-gnutls")]
# These have the names and values of libsrt's SRT_SOCKOPT and SRT_REJECT_REASON enumerations.
_SRTO_RCVSYN = 2
_SRTO_RCVTIMEO = 14
_SRTO_LATENCY = 23
_SRTO_PASSPHRASE = 26
_SRTO_CONNTIMEO = 36
_SRTO_STREAMID = 46
_SRTO_IPV6ONLY, _SRT_REJ_TIMEOUT = 54, 16
_MAX_MESSAGE_BYTES, _SOCKADDR_IN_BYTES = 1500, 16


@cache
def load_libsrt() -> ctypes.CDLL:
    """Load and initialise the system's libsrt."""
    for name in _LIBRARY_NAMES:
        with suppress(OSError):
            libsrt = ctypes.CDLL(name)
            libsrt.srt_getlasterror_str.restype = libsrt.srt_rejectreason_str.restype = ctypes.c_char_p
            libsrt.srt_setloglevel(0)
            libsrt.srt_startup()
            return libsrt
    raise InputError("srt:// sources need libsrt; on Debian and Ubuntu, `apt install srt-tools` brings it")


class SrtInput:
    """A readable file-like connection to `srt://HOST:PORT?mode=&passphrase=&streamid=&latency=`."""

    def __init__(self, address: str, timeout: float) -> None:
        # Fragments are not parsed, because stream IDs often start with "#".
        self._libsrt, url_parts = load_libsrt(), urlsplit(address, allow_fragments=False)
        # `parse_qs` is not used, because it would decode a "+" in a passphrase as a space.
        query = {key: unquote(value) for key, _, value in (pair.partition("=") for pair in url_parts.query.split("&"))}
        mode = query.get("mode", "caller" if url_parts.hostname else "listener")
        if set(query) - {"", "mode", "passphrase", "streamid", "latency"} or mode not in ("caller", "listener"):
            raise InputError("an SRT address takes only mode (caller or listener), passphrase, streamid and latency")
        self._socket = self._libsrt.srt_create_socket()
        try:
            self._configure_socket(query, round(1000 * timeout))
            socket_address = _pack_socket_address(url_parts.hostname or "0.0.0.0", url_parts.port or 0)
            if mode == "listener":
                self._accept_connection(socket_address, timeout)
            elif self._libsrt.srt_connect(self._socket, socket_address, len(socket_address)) < 0:
                reason = self._libsrt.srt_getrejectreason(self._socket)
                raise (SourceOfflineError if reason == _SRT_REJ_TIMEOUT else InputError)(
                    self._libsrt.srt_rejectreason_str(reason).decode()
                )
        except BaseException:
            self.close()
            raise
        self._buffer, self._unread_data = ctypes.create_string_buffer(_MAX_MESSAGE_BYTES), b""

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or no bytes after a timeout or an error."""
        if not self._unread_data:
            length = self._libsrt.srt_recvmsg(self._socket, self._buffer, _MAX_MESSAGE_BYTES)
            self._unread_data = self._buffer.raw[: max(length, 0)]
        data, self._unread_data = self._unread_data[:size], self._unread_data[size:]
        return data

    def close(self) -> None:
        self._libsrt.srt_close(self._socket)

    def _configure_socket(self, query: dict[str, str], timeout_ms: int) -> None:
        if not 10 <= len(query.get("passphrase", "-" * 10).encode()) <= 79:
            raise InputError("an SRT passphrase has 10 to 79 characters")
        if not (latency_ms := query.get("latency", "120")).isdecimal() or int(latency_ms) > 8000:
            raise InputError("SRT latency is in milliseconds, up to 8000")
        self._set_option(_SRTO_LATENCY, int(latency_ms))
        self._set_option(_SRTO_RCVTIMEO, timeout_ms + int(latency_ms))
        self._set_option(_SRTO_CONNTIMEO, timeout_ms)
        self._set_option(_SRTO_PASSPHRASE, query.get("passphrase", ""))
        self._set_option(_SRTO_STREAMID, query.get("streamid", ""))

    def _accept_connection(self, address: bytes, timeout: float) -> None:
        """Listen on `address` for up to `timeout` seconds, and replace the listening socket with the accepted one."""
        self._set_option(_SRTO_RCVSYN, 0)  # This makes `srt_accept` non-blocking.
        if len(address) > _SOCKADDR_IN_BYTES:  # From version 1.5.2, libsrt binds to [::] only if this option is set.
            self._set_option(_SRTO_IPV6ONLY, 0)
        self._check_status(self._libsrt.srt_bind(self._socket, address, len(address)))
        self._check_status(self._libsrt.srt_listen(self._socket, 1))
        deadline = time.monotonic() + timeout
        while (client_socket := self._libsrt.srt_accept(self._socket, None, None)) < 0:
            if time.monotonic() > deadline:
                raise SourceOfflineError("no camera has called with the right passphrase")
            time.sleep(0.05)
        self.close()
        self._socket = client_socket
        self._set_option(_SRTO_RCVSYN, 1)

    def _set_option(self, option: int, value: int | str) -> None:
        data = value.encode() if isinstance(value, str) else struct.pack("i", value)
        self._check_status(self._libsrt.srt_setsockflag(self._socket, option, data, len(data)))

    def _check_status(self, status: int) -> None:
        if status < 0:
            raise InputError(self._libsrt.srt_getlasterror_str().decode())


def _pack_socket_address(host: str, port: int) -> bytes:
    """Resolve `host`, and return the bytes of a C `sockaddr_in` or `sockaddr_in6`."""
    family, _, _, _, (ip_address, *_) = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
    header, packed_ip = struct.pack("H", family) + struct.pack("!H", port), socket.inet_pton(family, str(ip_address))
    return header + (packed_ip + bytes(8) if family == socket.AF_INET else bytes(4) + packed_ip + bytes(4))
