"""The receiving end of sd_notify(3)."""

import queue
import socket
import threading

from support.harness import TIMEOUT_SECONDS


class NotifySocket:
    """Reads in a thread, because Linux queues only 10 datagrams and the daemon drops the rest."""

    def __init__(self):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("")  # Linux picks an abstract name.
        self.address = "@" + self._socket.getsockname()[1:].decode()  # For NOTIFY_SOCKET.
        self._notifications = queue.SimpleQueue()
        threading.Thread(target=self._receive_until_shutdown, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception_details):
        self._socket.shutdown(socket.SHUT_RD)

    def wait_for_notification(self, prefix):
        while not self._notifications.get(timeout=TIMEOUT_SECONDS).startswith(prefix):
            pass

    def _receive_until_shutdown(self):
        with self._socket:
            while notification := self._socket.recv(4096):
                self._notifications.put(notification)
