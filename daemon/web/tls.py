"""TLS for the HTTP server, with the handshake in a worker thread.

Cheroot's own adapter shakes hands in the thread that accepts connections, where one silent client
would stall every operator's page until it timed out.
"""

import re
import socket
import ssl
from pathlib import Path
from typing import override

from cheroot.ssl.builtin import BuiltinSSLAdapter

from midwatch.daemon.settings.schema import ServerTlsSettings
from midwatch.engine.errors import InputError

_CERTIFICATE_PATTERN = re.compile(f"{ssl.PEM_HEADER}.+?{ssl.PEM_FOOTER}", re.DOTALL)


class DeferredHandshakeAdapter(BuiltinSSLAdapter):
    @override
    def wrap(self, sock: socket.socket) -> tuple[ssl.SSLSocket, dict[str, str]]:
        wrapped = self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return wrapped, {"wsgi.url_scheme": "https"}


def complete_handshake(connection: socket.socket) -> bool:
    """Return False if `connection` uses TLS and its handshake fails."""
    try:
        if isinstance(connection, ssl.SSLSocket):
            connection.do_handshake()  # It does nothing once the handshake is complete.
    except OSError:
        return False
    return True


def build_tls_adapter(settings: ServerTlsSettings) -> DeferredHandshakeAdapter:
    key = settings.key or settings.cert
    try:
        # An empty password makes an encrypted key fail instead of prompting.
        return DeferredHandshakeAdapter(str(settings.cert), str(key), private_key_password="")
    except (OSError, ValueError) as error:
        raise InputError(
            f"http.tls needs a PEM certificate in {settings.cert} and its unencrypted key in "
            f"{key}: {error}"
        ) from None


def read_leaf_certificate(path: Path) -> str:
    """Return the server's own certificate, without its issuers or a key in the same file."""
    return str(_CERTIFICATE_PATTERN.findall(path.read_text("latin-1"))[0]) + "\n"
