"""Service state notifications for systemd (the sd_notify protocol)."""

import os
import socket
from contextlib import suppress


def notify_systemd(state: str) -> None:
    """Send `state`, such as "READY=1", to `$NOTIFY_SOCKET` if that is set. Send errors are ignored."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
