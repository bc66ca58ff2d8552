"""The topics and payloads of the daemon's MQTT messages."""

from dataclasses import dataclass
from urllib.parse import quote

import msgspec

from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.topics import NO_SUBSYSTEM, escape_level, fill_template
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.message import EpisodeMessage

JSON_CONTENT_TYPE = "application/json"
CLOUDEVENTS_CONTENT_TYPE = "application/cloudevents+json"


@dataclass(frozen=True)
class EncodedMessage:
    payload: bytes
    content_type: str


def encode_message(
    message: EpisodeMessage | AdvisoryMessage, *, cloudevents: bool
) -> EncodedMessage:
    """Encode `message` as plain JSON or, if `cloudevents`, as a structured CloudEvent."""
    if not cloudevents:
        return EncodedMessage(msgspec.json.encode(message), JSON_CONTENT_TYPE)
    if isinstance(message, AdvisoryMessage):
        noun, subject, time = "advisory", message.advisory_id, message.updated_at
    else:
        noun, subject = "episode", message.episode_id
        time = message.detected_at if message.state == "opened" else message.end
    event = {
        "specversion": "1.0",
        "id": message.message_id,
        "source": f"/midwatch/{quote(message.source, safe='')}",
        "type": f"midwatch.{noun}.{message.state}",
        "subject": subject,
        "time": time,
        "datacontenttype": JSON_CONTENT_TYPE,
        "data": message,
    }
    return EncodedMessage(msgspec.json.encode(event), CLOUDEVENTS_CONTENT_TYPE)


def format_episode_topic(
    settings: Settings, message: EpisodeMessage, forbidden_characters: str
) -> str:
    names = {"source": message.source, "severity": message.severity}
    names["subsystem"] = message.subsystem or NO_SUBSYSTEM
    return _format_topic(settings, settings.alerts.topics.episodes, forbidden_characters, **names)


def format_advisory_topic(
    settings: Settings, message: AdvisoryMessage, forbidden_characters: str
) -> str:
    names = {"source": message.source, "subsystem": message.subsystem or NO_SUBSYSTEM}
    return _format_topic(settings, settings.alerts.topics.advisories, forbidden_characters, **names)


def format_active_topic(settings: Settings, source: str, forbidden_characters: str) -> str:
    return _format_topic(
        settings, settings.alerts.topics.active, forbidden_characters, source=source
    )


def format_status_topic(settings: Settings, forbidden_characters: str = "") -> str:
    return _format_topic(settings, settings.alerts.topics.status, forbidden_characters)


def _format_topic(
    settings: Settings, template: str, forbidden_characters: str, **names: str
) -> str:
    names["client_id"] = settings.mqtt.client_id
    levels = {key: escape_level(name, forbidden_characters) for key, name in names.items()}
    return fill_template(template, levels)
