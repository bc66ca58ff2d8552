"""The address, certificate and token files, by which local commands reach a daemon."""

import os
import re
import secrets
import ssl
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from midwatch.daemon.settings.paths import read_secret
from midwatch.engine.errors import InputError
lazy from midwatch.daemon.settings.schema import Settings

_TOKEN_PATTERN = re.compile(r"[!-~]{16,512}")
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ADDRESS_FILE_NAME = "address"
CERTIFICATE_FILE_NAME = "certificate.pem"  # A copy of the one that the daemon serves.


class DaemonAddress(NamedTuple):
    url: str
    token_file: Path
    certificate_file: Path


def write_address_file(settings: Settings, url: str) -> None:
    (settings.state_dir / _ADDRESS_FILE_NAME).write_text(
        f"{url}\n{get_token_file(settings).absolute()}\n"
    )


def read_address_file(state_dir: Path) -> DaemonAddress | None:
    try:
        url, file = (state_dir / _ADDRESS_FILE_NAME).read_text().splitlines()
    except OSError, ValueError:
        return None
    return DaemonAddress(url, Path(file), state_dir / CERTIFICATE_FILE_NAME)


def get_daemon_address(settings: Settings) -> DaemonAddress:
    """Return the address in the address file or, if there is none, that in `settings`."""
    http = settings.http
    return read_address_file(settings.state_dir) or DaemonAddress(
        format_url(http.host, http.port, has_tls=bool(http.tls)),
        get_token_file(settings),
        settings.state_dir / CERTIFICATE_FILE_NAME,
    )


def open_connection(
    url: str, certificate_file: Path | None, timeout_seconds: float
) -> HTTPConnection:
    """Over TLS, trust only `certificate_file`, whatever host it names, or else the system's CAs."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"write the URL like http://host:9464, not {url!r}")
    if parts.scheme == "http":
        return HTTPConnection(parts.netloc, timeout=timeout_seconds)
    context = ssl.create_default_context(cafile=certificate_file)
    if certificate_file:
        context.check_hostname = False
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return HTTPSConnection(parts.netloc, timeout=timeout_seconds, context=context)


def format_url(host: str, port: int, *, has_tls: bool = False) -> str:
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def get_token_file(settings: Settings) -> Path:
    return settings.http.token_file or settings.state_dir / "token"


def validate_token(text: str, origin: Path | str) -> str:
    if not _TOKEN_PATTERN.fullmatch(text.strip()):
        raise InputError(f"the token in {origin} must be 16 to 512 ASCII characters with no spaces")
    return text.strip()


def read_token(file: Path) -> str:
    return validate_token(read_secret(file) or "", file)


def read_configured_token(key: str, file: Path | None, credential: str | None) -> str:
    return validate_token(read_secret(file, credential) or "", f"{file or credential} ({key})")


def ensure_token(settings: Settings) -> str:
    """Return the configured token, or else a stored one that is generated at the first start."""
    file = get_token_file(settings)
    # A crash or a full disk between creating and writing the file leaves it empty.
    if settings.http.token_file is None and not (file.exists() and file.stat().st_size):
        with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(secrets.token_urlsafe(32) + "\n")
    return read_token(file)
