"""The schema of the settings file: the engine's sections and the daemon's."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from midwatch.daemon.settings.database import DatabaseSettings, find_packet_problems
from midwatch.daemon.settings.file_type import File
from midwatch.daemon.settings.paths import get_default_state_dir, read_secret
from midwatch.daemon.settings.subscriptions import PayloadSettings, Subscription
from midwatch.daemon.topics import find_placeholders, validate_topic
from midwatch.detectors.options import Options
from midwatch.engine.errors import InputError
from midwatch.engine.message import Severity
from midwatch.engine.settings.schema import EngineSettings, raise_problems
from midwatch.engine.settings.values import Duration
from midwatch.engine.settings.yaml_loader import MAX_BYTES, parse_settings
from midwatch.engine.times import DAY, HOUR, MINUTE, SECOND, format_duration

Role = Literal["viewer", "operator"]
BridgeType = Literal["alertmanager", "yamcs", "webhook"]


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,253}|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[\w:.%]*", host):
        raise ValueError("give the name or address alone, with no scheme or port")
    return host


def _validate_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it like http://host:9093")
    if not url.isprintable():
        raise ValueError("contains a control character")
    if parts.username is not None:
        raise ValueError("give username and password_file, and keep them out of the URL")
    return url


def _normalize_origin(url: str) -> str:
    """Normalize `url` to the form that browsers send in the Origin header."""
    parts = urlsplit(_validate_url(url).lower())
    default_port = ":80" if parts.scheme == "http" else ":443"
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


def _make_topic_validator(*allowed: str, required: str | None = None) -> AfterValidator:
    def validate_template(template: str) -> str:
        validate_topic(template)
        if re.search(r"^\$|[+#]", template):
            raise ValueError("a topic to publish on has no + or #, and does not start with $")
        if unknown := set(find_placeholders(template)) - set(allowed):
            raise ValueError(f"{{{min(unknown)}}} is none of {', '.join(allowed)}")
        if required and required not in find_placeholders(template):
            raise ValueError(f"must contain {{{required}}}, so that each has its own topic")
        return template

    return AfterValidator(validate_template)


def _convert_boolean_to_section(value: object) -> object:
    """Convert a boolean to a section, so that `tls: true` means `tls: {}` and false means None."""
    sections: dict[str, object] = {"true": {}, "yes": {}, "on": {}}
    sections |= {"false": None, "no": None, "off": None}
    return sections.get(str(value).lower(), value)


Host = Annotated[str, AfterValidator(_validate_host)]


def _get_default_client_id() -> str:
    instance = os.environ.get("MIDWATCH_INSTANCE")
    return f"midwatch-{instance}" if instance else "midwatch"


class TlsSettings(Options):
    ca: File | None = None  # None uses the system's certificate authorities.
    cert: File | None = None
    key: File | None = None

    @model_validator(mode="after")
    def _validate_key_has_cert(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("key needs cert")
        return self


class LoginSettings(Options):
    """Client credentials, and TLS settings for verifying the server."""

    username: str | None = None
    password_file: File | None = None
    password_credential: str | None = None
    tls: Annotated[TlsSettings | None, BeforeValidator(_convert_boolean_to_section)] = None

    @model_validator(mode="after")
    def _validate_password_source(self) -> Self:
        if self.password_file and self.password_credential:
            raise ValueError("give password_file or password_credential, not both")
        if (self.password_file or self.password_credential) and not self.username:
            raise ValueError("a password needs a username")
        return self

    def read_password(self) -> str | None:
        return read_secret(self.password_file, self.password_credential)


class MqttSettings(LoginSettings):
    host: Host = "127.0.0.1"
    port: int = Field(default_factory=lambda values: 8883 if values.get("tls") else 1883)
    client_id: str = Field(default_factory=_get_default_client_id, min_length=1, max_length=200)
    protocol: Literal["auto", "5", "3.1.1"] = "auto"
    keepalive: Duration = 30 * SECOND
    session_expiry: Duration = 7 * DAY

    @field_validator("port")
    @classmethod
    def _validate_port(cls, port: int) -> int:
        if not 0 < port < 2**16:
            raise ValueError("must be from 1 to 65535")
        return port

    @field_validator("keepalive")
    @classmethod
    def _validate_keepalive(cls, keepalive: int) -> int:
        if not SECOND <= keepalive <= 18 * HOUR:
            raise ValueError("must be from 1s to 18h")
        return keepalive

    @field_validator("client_id")
    @classmethod
    def _validate_client_id(cls, client_id: str) -> str:
        if not client_id.isprintable():
            raise ValueError("contains a control character")
        return client_id


class ServerTlsSettings(Options):
    cert: File
    key: File | None = None  # None if it is in `cert`.


class UserSettings(Options):
    role: Role
    token_file: File | None = None
    token_credential: str | None = None

    @model_validator(mode="after")
    def _validate_token_source(self) -> Self:
        if self.token_file and self.token_credential:
            raise ValueError("give token_file or token_credential, not both")
        return self


class ProxySettings(Options):
    user_header: str = Field("X-Forwarded-User", pattern=r"^[A-Za-z0-9-]+$")
    secret_file: File | None = None
    secret_credential: str | None = None
    default_role: Role = "viewer"  # Of a name that `http.users` does not list.

    @model_validator(mode="after")
    def _validate_secret_source(self) -> Self:
        if bool(self.secret_file) == bool(self.secret_credential):
            raise ValueError("give either secret_file or secret_credential")
        return self


class HttpSettings(Options):
    host: Host = "127.0.0.1"
    port: int = Field(9464, ge=0, le=65535)  # 0 selects a free port.
    token_file: File | None = None  # None generates a token in the state directory.
    # The sites whose pages may call the API.
    origins: list[Annotated[str, AfterValidator(_normalize_origin)]] = []
    tls: ServerTlsSettings | None = None
    users: dict[Annotated[str, Field(min_length=1, max_length=200)], UserSettings] = {}
    proxy: ProxySettings | None = None

    @model_validator(mode="after")
    def _validate_users_can_sign_in(self) -> Self:
        for name, user in self.users.items():
            if not (self.proxy or user.token_file or user.token_credential):
                raise ValueError(f"the user {name!r} needs a token_file, unless there is a proxy")
        return self


class HistorySettings(Options):
    retention: Duration = 400 * DAY
    max_size: ByteSize = Field(ByteSize(20 * 10**9), ge=10**5)
    flush_every: Duration = 5 * MINUTE  # Until then, samples are in the journal only.


class TrainerSettings(Options):
    timeout: Duration = 2 * HOUR  # A fit that takes longer counts as hung.


class AlertTopics(Options):
    episodes: Annotated[
        str, _make_topic_validator("source", "severity", "subsystem", "client_id")
    ] = "alerts/episodes"
    advisories: Annotated[str, _make_topic_validator("source", "subsystem", "client_id")] = (
        "alerts/advisories"
    )
    active: Annotated[str, _make_topic_validator("source", "client_id", required="source")] = (
        "alerts/active/{source}"
    )
    status: Annotated[str, _make_topic_validator("client_id")] = "alerts/status/{client_id}"


class AlertSettings(Options):
    topics: AlertTopics = AlertTopics.model_construct()
    cloudevents: bool = False
    heartbeat: Duration = 30 * SECOND


class BridgeSettings(LoginSettings):
    type: BridgeType
    url: Annotated[str, AfterValidator(_validate_url)]
    token_file: File | None = None
    token_credential: str | None = None
    timeout: Duration = 10 * SECOND
    min_severity: Severity = "WATCH"
    subsystems: list[str] = Field(["*"], min_length=1)  # Names or patterns.
    instance: str | None = None  # Yamcs.
    labels: dict[Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")], str] = {}
    hold: Duration = 10 * MINUTE  # Alertmanager: the minimum time for which an alert fires.
    cloudevents: bool = False  # Webhook.

    @model_validator(mode="after")
    def _validate_keys_for_type(self) -> Self:
        required_types = {"instance": "yamcs", "cloudevents": "webhook"}
        required_types |= {"labels": "alertmanager", "hold": "alertmanager"}
        for key, required_type in required_types.items():
            if (
                self.type != required_type
                and getattr(self, key) != type(self).model_fields[key].default
            ):
                raise ValueError(f"{key} goes with type {required_type}")
        if self.type == "yamcs" and not self.instance:
            raise ValueError("type yamcs needs instance")
        if sum(map(bool, (self.username, self.token_file, self.token_credential))) > 1:
            raise ValueError("give one of username, token_file and token_credential")
        if self.tls and urlsplit(self.url).scheme != "https":
            raise ValueError("tls needs a url that starts with https")
        return self

    def read_token(self) -> str | None:
        return read_secret(self.token_file, self.token_credential)


class Settings(EngineSettings):
    mqtt: MqttSettings = Field(default_factory=MqttSettings.model_construct)
    subscriptions: list[Subscription] = Field([Subscription.model_construct()], min_length=1)
    database: DatabaseSettings = DatabaseSettings.model_construct()
    payloads: PayloadSettings = PayloadSettings.model_construct()
    state_dir: File = Field(default_factory=get_default_state_dir)
    http: HttpSettings = HttpSettings.model_construct()
    history: HistorySettings = Field(HistorySettings.model_construct(), validate_default=True)
    trainer: TrainerSettings = TrainerSettings.model_construct()
    alerts: AlertSettings = AlertSettings.model_construct()
    bridges: dict[str, BridgeSettings] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _import_channels(
        cls, keys: object, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        """Import the database first, because entries in `channels` may be incomplete without it."""
        if not isinstance(keys, dict) or "database" not in keys:
            return handler(keys)
        try:
            database = DatabaseSettings.model_validate(keys["database"], context=info.context)
        except ValidationError:
            return handler(keys)  # It reports the error with its key path.
        if not database.has_files:
            return handler(keys)
        channels = database.load_database().channels
        configured = keys.get("imported_channels", {})
        imported = channels | configured if isinstance(configured, dict) else configured
        settings = handler(keys | {"database": database, "imported_channels": imported})
        if not configured:
            # A dump has the snapshots, from which validation imports the channels again.
            settings.model_fields_set.discard("imported_channels")
        return settings

    @model_validator(mode="after")
    def _validate_packet_subscriptions(self) -> Self:
        raise_problems(
            (("subscriptions", index, *location), text)
            for index, subscription in enumerate(self.subscriptions)
            if subscription.format == "ccsds"
            for location, text in find_packet_problems(subscription, self.database)
        )
        return self

    @field_validator("bridges", mode="before")
    @classmethod
    def _infer_bridge_types(cls, bridges: object) -> object:
        if not isinstance(bridges, dict):
            return bridges
        return {
            name: {"type": name} | entry
            if isinstance(entry, dict) and name in get_args(BridgeType)
            else entry
            for name, entry in bridges.items()
        }

    @field_validator("history")
    @classmethod
    def _validate_retention(cls, history: HistorySettings, info: ValidationInfo) -> HistorySettings:
        training = info.data.get("training")
        if training and history.retention < training.window:
            if "retention" not in history.model_fields_set:
                return history.model_copy(update={"retention": training.window})
            window = format_duration(training.window)
            raise ValueError(f"retention is shorter than training.window ({window})")
        return history


def load_settings(path: Path | str | None) -> Settings:
    """Read the settings file at `path`, or return the defaults if `path` is None."""
    if path is None:
        return Settings()
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the settings in {path}: {error.strerror}") from None
    return parse_settings(Settings, content, str(path), path.absolute().parent)
