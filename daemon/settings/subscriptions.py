"""Settings of subscriptions: their topics, and how their payloads are decoded."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    field_validator,
    model_validator,
)
lazy import jmespath

from midwatch.daemon.settings.packet_time import parse_bit_range, parse_time_unit
from midwatch.daemon.topics import TopicPattern, find_placeholders
from midwatch.detectors.options import Options
from midwatch.engine.settings.values import Duration
from midwatch.engine.times import EARLIEST, LATEST, MINUTE, to_nanoseconds

FormatName = Literal["json", "telegraf", "influx", "senml", "yamcs", "sparkplug", "ccsds"]
TimeUnit = Literal["s", "ms", "us", "ns"]
TimeScale = Literal["unix", "gps", "tai", "j2000"]

ROOT_PREFIX = "$."  # A JSON path with this prefix starts at the payload's root, not at the record.

# Placeholders that a format provides besides the topic's. The tagged formats provide every tag.
_FORMAT_PLACEHOLDERS = {"sparkplug": {"group", "node", "device"}}
_TAGGED_FORMATS = ("influx", "telegraf")


def _validate_topic_pattern(topic: str) -> str:
    TopicPattern(topic)
    return topic


def _validate_json_path(path: str) -> str:
    expression = path.removeprefix(ROOT_PREFIX)
    try:
        jmespath.compile("@" if expression == "$" else expression)
    except ValueError, RecursionError:
        hint = "a key with a dash or a space needs double quotes inside single ones: '\"bus-a\"'"
        raise ValueError(f"{expression[:60]!r} is not JMESPath; {hint}") from None
    return path


def _validate_epoch(text: str) -> str:
    if not EARLIEST <= to_nanoseconds(datetime.fromisoformat(text)) <= LATEST:
        raise ValueError("must lie in the years 1900 to 2150")
    return text


def _to_lowercase(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


JsonPath = Annotated[str, AfterValidator(_validate_json_path)]
StringList = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class TimestampSettings(Options):
    """How to interpret a numeric timestamp."""

    unit: TimeUnit | None = None  # None uses the format's default.
    scale: Annotated[TimeScale, BeforeValidator(_to_lowercase)] = "unix"
    # None uses the scale's epoch.
    epoch: Annotated[str, AfterValidator(_validate_epoch)] | None = None
    fields: dict[str, str] = {}  # For ccsds: the unit of each field in the sum.

    @field_validator("fields")
    @classmethod
    def _validate_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        for key, unit in fields.items():
            parse_bit_range(key)
            parse_time_unit(unit)
        return fields


class JsonPaths(Options):
    """The location of each sample field, as JMESPath from the record or, after `$.`, the root."""

    records: JsonPath | None = None
    time: JsonPath | None = None
    source: JsonPath | None = None
    channel: JsonPath | None = None
    value: JsonPath | None = None
    values: JsonPath | None = None
    unit: JsonPath | None = None
    valid: JsonPath | None = None
    valid_when: StringList = ["true", "1"]
    stale: JsonPath | None = None
    stale_when: StringList = ["true", "1"]
    playback: JsonPath | None = None
    playback_when: StringList = ["true", "1"]

    @model_validator(mode="after")
    def _validate_value_paths(self) -> Self:
        if self.value and self.values:
            raise ValueError("give value or values, not both")
        if not self.value and not self.values:
            raise ValueError("give value, the path of one reading, or values, of an object of them")
        return self


class Subscription(Options):
    topic: Annotated[str, AfterValidator(_validate_topic_pattern)] = "telemetry/#"
    format: Annotated[FormatName, BeforeValidator(_to_lowercase)] = "json"
    source: str | None = Field(None, min_length=1)
    channel: str | None = Field(None, min_length=1)
    time: TimestampSettings = TimestampSettings.model_construct()
    paths: JsonPaths | None = None
    playback: bool = False
    rebirth: bool = True
    container: str | None = Field(None, min_length=1)  # For ccsds. None infers the root.

    @property
    def filter(self) -> str:
        """The MQTT topic filter to subscribe to."""
        return TopicPattern(self.topic).filter

    @model_validator(mode="before")
    @classmethod
    def _expand_topic_shorthand(cls, value: object) -> object:
        return {"topic": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_keys_for_format(self) -> Self:
        if self.paths and self.format != "json":
            raise ValueError("paths go with format json")
        if self.paths and self.paths.source and self.source:
            raise ValueError("give source or paths.source, not both")
        if self.format in ("senml", "sparkplug", "yamcs") and self.time.model_fields_set:
            raise ValueError(f"{self.format} fixes its own times; remove time")
        if self.format != "ccsds" and (self.container or self.time.fields):
            raise ValueError("container and time.fields go with format ccsds")
        if self.format == "ccsds":
            if self.channel:
                raise ValueError("the database names the channels of ccsds; remove channel")
            if self.time.unit or (self.time.model_fields_set and not self.time.fields):
                raise ValueError("give each unit in time.fields, like {SECONDS: s, FINE: fraction}")
        if "name" in find_placeholders(self.source or ""):
            raise ValueError("{name} goes in channel, not in source")
        if find_placeholders(self.channel or "").count("name") > 1:
            raise ValueError("{name} appears twice in channel")
        if self.format not in _TAGGED_FORMATS:
            known = {
                "source",
                "channel",
                *find_placeholders(self.topic),
                *_FORMAT_PLACEHOLDERS.get(self.format, ()),
            }
            for template, allowed in ((self.source, known), (self.channel, known | {"name"})):
                if unknown := set(find_placeholders(template or "")) - allowed:
                    choices = ", ".join(sorted(allowed))
                    raise ValueError(f"{{{min(unknown)}}} in {template!r} is none of {choices}")
        return self


class PayloadSettings(Options):
    max_size: ByteSize = Field(ByteSize(2**20), ge=64, le=2**28)
    retained_within: Duration = 10 * MINUTE
