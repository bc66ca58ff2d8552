"""The listening socket and its threads."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import override

import structlog
from cheroot import wsgi
from cheroot.server import HTTPConnection, HTTPRequest

from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.web.access import build_access_policy
from midwatch.daemon.web.app import build_app
from midwatch.daemon.web.discovery import (
    CERTIFICATE_FILE_NAME,
    ensure_token,
    format_url,
    write_address_file,
)
from midwatch.daemon.web.routes.common import MAX_BULK_BODY_BYTES
from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.daemon.web.tls import build_tls_adapter, complete_handshake, read_leaf_certificate
from midwatch.engine.errors import InputError

log = structlog.get_logger()


class _Request(HTTPRequest):
    def read_request_headers(self) -> bool:
        """Drop names with underscores: WSGI merges `X_Forwarded_User` with the proxy's header."""
        is_valid = bool(super().read_request_headers())  # type: ignore[no-untyped-call]
        self.inheaders = {name: value for name, value in self.inheaders.items() if b"_" not in name}
        return is_valid


class _Connection(HTTPConnection):
    RequestHandlerClass = _Request

    @override
    def communicate(self) -> bool:
        """Serve one request. Return False if the connection must be closed."""
        return complete_handshake(self.socket) and bool(super().communicate())  # type: ignore[no-untyped-call]


class HttpServer(wsgi.Server):
    ConnectionClass = _Connection
    max_request_header_size = 32_768
    max_request_body_size = MAX_BULK_BODY_BYTES
    keep_alive_conn_limit = 64

    @property
    def port(self) -> int:
        return int(self.bind_addr[1])

    @property
    def url(self) -> str:
        return format_url(self.bind_addr[0], self.port, has_tls=self.ssl_adapter is not None)

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        log.log(level, "HTTP server", detail=msg, exc_info=traceback)

    def listen_in_background(self) -> None:
        bind_result: Future[None] = Future()

        def bind_and_serve() -> None:
            try:
                self.prepare()
            except OSError as error:
                bind_result.set_exception(error)
            else:
                bind_result.set_result(None)
                self.serve()

        # The workers inherit `daemon` from this thread, so none can block the process's exit.
        threading.Thread(target=bind_and_serve, name="http", daemon=True).start()
        bind_result.result()


def start_server(proxy: ServiceProxy, settings: Settings) -> HttpServer:
    """Serve requests in background threads until the server's `stop` is called."""
    http = settings.http
    app = build_app(proxy, build_access_policy(http, ensure_token(settings)))
    server = HttpServer((http.host, http.port), app, request_queue_size=128, shutdown_timeout=1)
    if http.tls:
        server.ssl_adapter = build_tls_adapter(http.tls)
    try:
        server.listen_in_background()
    except OSError as error:
        raise InputError(
            f"cannot listen on {http.host} port {http.port} (set http.host and http.port): {error}"
        ) from None
    with suppress(OSError):  # A full disk must not stop monitoring; commands can use --url.
        if http.tls:
            certificate = read_leaf_certificate(http.tls.cert)
            (settings.state_dir / CERTIFICATE_FILE_NAME).write_text(certificate)
        write_address_file(settings, server.url)
    return server
