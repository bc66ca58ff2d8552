"""A topic's subscription and reader, and how source and channel names are built for it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from midwatch.daemon.payloads.collector import SampleCollector
from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.settings.subscriptions import Subscription
from midwatch.daemon.topics import TopicMatch, fill_template, find_placeholders, unescape_level
from midwatch.engine.telemetry.samples import PLAYBACK

_NAME_MARKER = "\ud800"  # Stands for `{name}`. Valid UTF-8 never contains a lone surrogate.


class Reader(Protocol):
    """Parses one subscription's payloads. Each format's module has a class of this name."""

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        """Add the samples in `payload` to `collector`, or raise PayloadError."""


@dataclass(frozen=True, slots=True)
class ChannelNamer:
    """Builds channel names from the names in a payload."""

    prefix: str
    suffix: str = ""

    def format_name(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    def format_names[Names: Iterable[str]](self, names: Names) -> Names | list[str]:
        prefix, suffix = self.prefix, self.suffix
        return [f"{prefix}{name}{suffix}" for name in names] if prefix or suffix else names


class ResolvedNames(NamedTuple):
    source: str
    namer: ChannelNamer


class Route:
    """What is derived from one topic. The decoder caches it."""

    __slots__ = (
        "_max_name_length",
        "flags",
        "levels",
        "namer",
        "reader",
        "reader_cache",
        "single_value_channel",
        "source",
        "subscription",
    )

    def __init__(
        self,
        subscription: Subscription,
        reader: Reader,
        topic: str,
        match: TopicMatch,
        max_name_length: int,
    ) -> None:
        self.subscription, self.reader = subscription, reader
        self._max_name_length = max_name_length
        self.flags = PLAYBACK if subscription.playback else 0
        named_levels, unnamed_levels = match
        source_level, *channel_levels = topic.split("/")[1:] or [""]
        template = subscription.source
        # If the settings locate the source, the remaining wildcard levels are the channel.
        if "source" in named_levels or (
            template and set(find_placeholders(template)) <= set(named_levels) - {"channel"}
        ):
            channel_levels = "/".join(filter(None, unnamed_levels)).split("/")
        self.levels = {"source": source_level, "channel": "/".join(channel_levels)} | named_levels
        for key, text in self.levels.items():
            self.levels[key] = "/".join(map(unescape_level, text.split("/")))
        self.reader_cache: object = None  # Whatever else the reader derives from the topic.
        self.source = ""
        self.namer = ChannelNamer("")
        self.single_value_channel = ""  # The channel of a payload that is one unnamed value.
        if subscription.format in ("json", "senml", "yamcs", "ccsds"):
            prefix = self.levels["channel"] if subscription.format == "json" else ""
            self.source, self.namer = self.resolve_names({}, [prefix])
            channel = self.namer.format_name("") if subscription.channel else prefix
            self.single_value_channel = channel.strip("/")

    def resolve_names(self, tags: Mapping[str, str], default_path: list[str]) -> ResolvedNames:
        """Fill the subscription's `source` and `channel` templates from the topic and `tags`.

        Without a `channel` template, channel names are prefixed with the levels of `default_path`.
        """
        values = {**self.levels, **tags, "name": _NAME_MARKER}
        source_template, channel_template = self.subscription.source, self.subscription.channel
        try:
            source = (
                fill_template(source_template, values) if source_template else self.levels["source"]
            )
            path = [fill_template(channel_template, values)] if channel_template else default_path
        except KeyError as error:
            detail = f"there is no tag {error}, which the subscription's templates use"
            raise PayloadError("bad_name", detail) from None
        channel = "/".join(filter(None, path))
        if _NAME_MARKER not in channel:
            channel += f"/{_NAME_MARKER}" if channel else _NAME_MARKER
        prefix, _, suffix = channel.partition(_NAME_MARKER)
        # Truncated so that a long part is not copied into thousands of names. It is still rejected.
        limit = self._max_name_length + 1
        return ResolvedNames(source, ChannelNamer(prefix[:limit], suffix[:limit]))
