"""Decodes a batch of MQTT messages into each source's samples, with no I/O and no clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

import msgspec

from midwatch.daemon.payloads.aliases import AliasRegistry, SenderState
from midwatch.daemon.payloads.collector import MAX_VALUES, SampleCollector
from midwatch.daemon.payloads.columns import build_samples
from midwatch.daemon.payloads.messages import RawMessage, RebirthRequest
from midwatch.daemon.payloads.rejects import PayloadError, Reject
from midwatch.daemon.payloads.route import Reader, Route
from midwatch.daemon.settings.output_topics import compile_output_topic_pattern
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.settings.subscriptions import Subscription
from midwatch.daemon.topics import TopicPattern
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.storage.envelope import pack, unpack
from midwatch.engine.telemetry.samples import Samples
lazy from midwatch.daemon.payloads.ccsds import reader as ccsds_reader
lazy from midwatch.daemon.payloads.sparkplug_session import create_rebirth_request

# The route cache is cleared at either limit, so that a flood of distinct topics cannot fill memory.
_MAX_CACHED_ROUTES = 200_000
_MAX_CACHED_TOPIC_CHARACTERS = 20_000_000


@dataclass(frozen=True)
class DecodeResult:
    samples: dict[str, Samples]  # By source.
    rejects: list[Reject]
    rebirth_requests: list[RebirthRequest]


class _Snapshot(msgspec.Struct):
    senders: dict[str, SenderState]


class _Handler(NamedTuple):
    subscription: Subscription
    pattern: TopicPattern
    reader: Reader


def _create_reader(
    subscription: Subscription, aliases: AliasRegistry, settings: Settings
) -> Reader:
    """Import the module that is named after the format, so that unused formats are not loaded."""
    module_name: str = subscription.format
    if module_name == "ccsds":
        return ccsds_reader.Reader(subscription, aliases, settings)
    if module_name == "json":
        module_name = "any_json" if subscription.paths else "packets"
    reader_class: Callable[[Subscription, AliasRegistry], Reader] = import_module(
        f"midwatch.daemon.payloads.{module_name}"
    ).Reader
    return reader_class(subscription, aliases)


class Decoder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._aliases = AliasRegistry()
        self._handlers = [
            _Handler(
                subscription,
                TopicPattern(subscription.topic),
                _create_reader(subscription, self._aliases, settings),
            )
            for subscription in settings.subscriptions
        ]
        self._output_topic_pattern = compile_output_topic_pattern(settings)
        self._routes: dict[str, Route] = {}
        self._cached_character_count = 0
        get_resolver = lru_cache(1000)(
            lambda source: settings.select_source(source).build_channel_resolver()
        )
        self._resolve_channel: Callable[[str, str], ChannelSettings] = lru_cache(20_000)(
            lambda source, name: get_resolver(source)(name)
        )

    def decode(self, messages: Sequence[RawMessage]) -> DecodeResult:
        """Return the samples and rejects in `messages`. Never raises, whatever they contain."""
        max_name_length = self._settings.caps.name_length
        collector = SampleCollector(messages, max_name_length, self._get_channel_settings)
        routes, max_size = self._routes, int(self._settings.payloads.max_size)
        for index, message in enumerate(messages):
            collector.message_index, collector.remaining_value_count = index, MAX_VALUES
            try:
                route = routes.get(message.topic) or self._create_route(message.topic)
                if len(message.payload) > max_size:
                    raise PayloadError("too_large", f"over payloads.max_size ({max_size:,} bytes)")
                collector.subscription_flags = route.flags
                route.reader.read(route, message.payload, collector)
            except PayloadError as error:
                collector.add_reject(error.reason, error.detail)
            except RecursionError:
                collector.add_reject("too_deep", "the payload is nested too deeply to parse")
            except Exception as error:
                # The message is in the journal, so raising would crash the daemon at every start.
                collector.add_reject("internal", f"internal error in the decoder: {error!r}")
        samples = build_samples(collector, self._settings.payloads.retained_within)
        return DecodeResult(samples, collector.list_rejects(), collector.rebirth_requests)

    def list_rebirth_requests(self, now: int) -> list[RebirthRequest]:
        """Return a request for each known Sparkplug node. This changes no state.

        Nodes publish only changes, at QoS 0, so after an outage any value may be out of date.
        """
        requests = []
        for key, sender in self._aliases.senders.items():
            match key.split("/"):
                case [namespace, group, "NCMD", node] if "" in sender.online_devices:
                    birth_topic = f"{namespace}/{group}/NBIRTH/{node}"
                    for subscription, pattern, _ in self._handlers:
                        if pattern.match_topic(birth_topic):
                            if subscription.format == "sparkplug" and subscription.rebirth:
                                requests.append(create_rebirth_request(key, now))
                            break
        return requests

    def create_snapshot(self) -> bytes:
        """Serialize the aliases that senders have announced."""
        return pack("aliases", _Snapshot(self._aliases.senders))

    def restore_snapshot(self, snapshot: bytes) -> None:
        """Load the aliases in `snapshot`, or raise StoredStateError."""
        self._aliases.load(unpack("aliases", snapshot, _Snapshot).senders)

    def _get_channel_settings(self, source: str, name: str) -> ChannelSettings:
        limit = self._settings.caps.name_length + 1  # Longer names are rejected, and not cached.
        return self._resolve_channel(source[:limit] if self._settings.sources else "", name[:limit])

    def _create_route(self, topic: str) -> Route:
        if self._output_topic_pattern.fullmatch(topic):
            raise PayloadError("own_alert", "one of Midwatch's own alerts, not telemetry")
        for subscription, pattern, reader in self._handlers:
            if match := pattern.match_topic(topic):
                route = Route(subscription, reader, topic, match, self._settings.caps.name_length)
                break
        else:
            raise PayloadError("unsubscribed", "no subscription matches the topic")
        self._cached_character_count += len(topic)
        if (
            len(self._routes) >= _MAX_CACHED_ROUTES
            or self._cached_character_count > _MAX_CACHED_TOPIC_CHARACTERS
        ):
            self._routes.clear()
            self._cached_character_count = 0
        self._routes[topic] = route
        return route
