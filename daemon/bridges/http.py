"""The base of the HTTP bridges: authentication, TLS and classification of failures."""

import logging
from collections.abc import Mapping, Sequence

import httpx

from midwatch.daemon.bridges.protocol import RejectedError, UnreachableError
from midwatch.daemon.mqtt.connection import create_tls_context
from midwatch.daemon.mqtt.messages import JSON_CONTENT_TYPE
from midwatch.daemon.settings.schema import BridgeSettings, TlsSettings
from midwatch.daemon.topics import NO_SUBSYSTEM
from midwatch.engine.errors import InputError
from midwatch.engine.message import SEVERITIES, EpisodeMessage
from midwatch.engine.settings.patterns import matches_pattern
from midwatch.engine.times import SECOND

# These statuses mean that the message is at fault. Any other failure, including a wrong password
# or path, can be corrected, so the message is retried.
_REJECTION_STATUSES = (400, 413, 422)

# These loggers print URLs and headers, and a webhook's URL often contains a secret.
logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("httpcore").setLevel(logging.WARNING)


class HttpBridge:
    refresh_interval_seconds: float | None = None

    def __init__(self, settings: BridgeSettings) -> None:
        self.settings = settings
        self._client = httpx.Client(
            verify=create_tls_context(settings.tls or TlsSettings()),
            timeout=settings.timeout / SECOND,
            trust_env=False,
        )

    def matches_filters(self, message: EpisodeMessage) -> bool:
        settings, subsystem = self.settings, message.subsystem or NO_SUBSYSTEM
        is_severe = SEVERITIES.index(message.severity) >= SEVERITIES.index(settings.min_severity)
        return is_severe and any(matches_pattern(subsystem, key) for key in settings.subsystems)

    def post_request(self, url: str, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        headers = {"Content-Type": JSON_CONTENT_TYPE, **(headers or {})}
        settings, basic_auth = self.settings, None
        try:
            # Secrets are read for each request, so that they can be rotated without a restart.
            if token := settings.read_token():
                headers["Authorization"] = f"Bearer {token}"
            if settings.username:
                basic_auth = (settings.username, settings.read_password() or "")
            with self._client.stream(
                "POST", url, content=body, headers=headers, auth=basic_auth
            ) as response:
                status = response.status_code
        except (InputError, httpx.NetworkError, httpx.TimeoutException) as error:
            raise UnreachableError(str(error) or type(error).__name__) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            # The text of these may quote a header or the URL.
            raise UnreachableError(type(error).__name__) from None
        if not 200 <= status < 300:
            error_type = RejectedError if status in _REJECTION_STATUSES else UnreachableError
            raise error_type(f"HTTP {status} {httpx.codes.get_reason_phrase(status)}")

    def refresh_active(self, active: Sequence[EpisodeMessage]) -> None:
        """Do nothing: by default, a receiver keeps its state without refreshes."""

    def close(self) -> None:
        self._client.close()
