"""The sd_notify(3) protocol. Nothing is sent unless NOTIFY_SOCKET is set."""

import os
import socket
import time
from contextlib import suppress


def send_notification(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto("\n".join(assignments).encode(), address)


def notify_reloading() -> None:
    send_notification("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
