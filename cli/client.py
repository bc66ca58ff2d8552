"""The HTTP API client that operator commands use to reach a running daemon."""

import functools
import getpass
import http.client
import json
import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import click
import yaml

from midwatch.cli.options import config_option
from midwatch.cli.progress import print_progress_lines
from midwatch.cli.terminal import escape_unprintable
from midwatch.daemon.settings.paths import get_default_state_dir
from midwatch.daemon.web import discovery
from midwatch.engine.errors import InputError
lazy from midwatch.daemon.settings.schema import load_settings

_TIMEOUT_SECONDS = 30


class BusyError(InputError):
    """The daemon is reachable, but its main loop did not respond in time."""


class Client:
    def __init__(
        self, url: str, read_token: Callable[[], str], certificate_file: Path | None = None
    ) -> None:
        self._certificate_file = certificate_file
        self.url = url.rstrip("/")
        self._read_token = read_token  # Called on demand: reads on loopback need no token.

    def get(self, path: str, **query: object) -> Any:
        parameters = {key: value for key, value in query.items() if value is not None}
        return self._call_api(
            "GET", f"{path}?{urlencode(parameters, doseq=True, errors='replace')}", None
        )

    def post_json(self, path: str, **body: object) -> Any:
        return self._call_api("POST", path, json.dumps(body))

    def get_sign_in_url(self) -> str:
        """Return the page URL with the token in its fragment, which browsers do not send."""
        return f"{self.url}/#{urlencode({'token': self._read_token()})}"

    def _call_api(self, method: str, path: str, body: str | None) -> Any:
        status, content = self._send_request(method, path, body, authenticate=body is not None)
        if status == http.HTTPStatus.UNAUTHORIZED and body is None:
            status, content = self._send_request(method, path, body, authenticate=True)
        try:
            document = json.loads(content)
            if status == http.HTTPStatus.OK:
                return document
            is_busy = status == http.HTTPStatus.SERVICE_UNAVAILABLE
            raise (BusyError if is_busy else InputError)(escape_unprintable(document["error"]))
        except ValueError, KeyError, TypeError:
            raise InputError(
                f"{self.url} returned status {status} without a Midwatch response"
            ) from None

    def _send_request(
        self, method: str, path: str, body: str | None, authenticate: bool
    ) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        if authenticate:
            headers["Authorization"] = f"Bearer {self._read_token()}"
        try:
            with (
                print_progress_lines(lambda: "Still waiting for the daemon"),
                closing(
                    discovery.open_connection(self.url, self._certificate_file, _TIMEOUT_SECONDS)
                ) as connection,
            ):
                connection.request(method, f"{urlsplit(self.url).path}/api/{path}", body, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(
                f"no daemon responds at {self.url} ({error}); "
                "start `midwatch run`, or give its --config or --url"
            ) from None


def find_daemon(config: Path | None, url: str | None, token_file: Path | None) -> Client:
    def read_token() -> str:
        if token_file:
            return discovery.read_token(token_file)
        if token := os.environ.get("MIDWATCH_TOKEN"):
            return discovery.validate_token(token, "MIDWATCH_TOKEN")
        hint = "give --token-file or set MIDWATCH_TOKEN"
        if url and not config:  # Never send the local daemon's token to an arbitrary `url`.
            raise InputError(f"this needs the daemon's token: {hint}")
        try:
            return discovery.read_token(_find_daemon_address(config).token_file)
        except InputError as error:
            raise InputError(f"{error}; use the daemon's --config, or {hint}") from None

    if url:
        return Client(url, read_token)
    address = _find_daemon_address(config)
    return Client(address.url, read_token, address.certificate_file)


def _find_daemon_address(config: Path | None) -> discovery.DaemonAddress:
    """Try the address file first: validation is slow, and invalid settings must not block."""
    with suppress(OSError, ValueError, AttributeError, RuntimeError, yaml.YAMLError):
        if address := discovery.read_address_file(_read_state_dir(config)):
            return address
    return discovery.get_daemon_address(load_settings(config))


def _read_state_dir(config: Path | None) -> Path:
    document = yaml.load(config.read_bytes(), yaml.CSafeLoader) if config else None
    if config and document and (configured := document.get("state_dir")):
        return config.parent / Path(str(configured)).expanduser()
    return get_default_state_dir()


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that locate the daemon: the parameters of `find_daemon`."""
    url = click.option("--url", envvar="MIDWATCH_URL", help="The address of a daemon elsewhere.")
    token_file = click.option(
        "--token-file",
        type=click.Path(path_type=Path),
        help="Its token file; or set MIDWATCH_TOKEN.",
    )
    return config_option(url(token_file(command)))


def pass_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add `connection_options`, and pass a `client` to `command` instead."""

    @connection_options
    @functools.wraps(command)
    def run_with_client(
        config: Path | None, url: str | None, token_file: Path | None, **options: Any
    ) -> None:
        command(client=find_daemon(config, url, token_file), **options)

    return run_with_client


def audit_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --who and --why, which the audit log records for every change."""
    who = click.option("--who", default=_get_login_name, help="Defaults to your login name.")
    why = click.option("--why", default="", help="The reason, for the audit log.")
    return who(why(command))


def _get_login_name() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except KeyError, OSError:  # A container's user may have no name.
        return f"uid {os.getuid()}"


def quote_path_segment(name: str) -> str:
    return quote(name.strip(), safe="", errors="replace")
