"""Decodes a file of messages with the daemon's decoder and the subscription that matches it."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import batched, islice

import numpy as np

from midwatch.backtest.archives.columns import SOURCE_HEADERS
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.layout import SourceBlock
from midwatch.backtest.archives.messages.formats import (
    MESSAGE_FORMATS,
    Message,
    MessageFormat,
    detect_json_format,
    parse_json,
    split_lines,
)
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.series_detection import is_identifier_header
from midwatch.backtest.archives.timestamps import MIN_UNIX_TIME, is_timestamp
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.payloads.packets import Packet
from midwatch.daemon.payloads.rejects import Reject
from midwatch.daemon.settings.schema import Settings, load_settings
from midwatch.daemon.settings.subscriptions import Subscription, TimestampSettings
from midwatch.daemon.topics import TopicPattern, escape_level, find_placeholders
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_TIMESTAMP, Samples

_BATCH_MESSAGES = 4096
_DETECTION_LINES = 20  # A file may start with metadata or a truncated line.
# Without --topic, messages get a topic of this pattern, which carries the names from the path.
_FILE_TOPIC = "archive/{source}/{channel}"
# These rejects drop one value, as a blank cell does. Any other means that a row is unreadable.
_SKIPPED_VALUE_REASONS = ("null", "bad_value")
# These are normal in a recording of packets, so they are only counted.
_COUNTED_PACKET_REASONS = ("unknown_packet", "short_packet", "sequence_gap", "bad_value")
_TIME_UNITS = ("s", "ms", "us", "ns")


class MessageFileReader:
    def __init__(self, options: ReadOptions, diagnostics: Diagnostics) -> None:
        self._options, self._diagnostics = options, diagnostics

    @cached_property
    def _settings(self) -> Settings:
        return load_settings(self._options.config)

    def find_subscription(self, file: InputPath, format_name: str) -> Subscription | None:
        """Return the subscription for `file`, or None if it has plain JSON records."""
        options, subscriptions = self._options, self._settings.subscriptions
        if format_name not in MESSAGE_FORMATS:
            raise InputError(f"--format must be one of {', '.join(MESSAGE_FORMATS)}")
        if options.topic:
            for subscription in subscriptions:
                if TopicPattern(subscription.topic).match_topic(options.topic):
                    return subscription
            raise InputError(
                f"no subscription matches --topic {quote_text(options.topic)}; pass the settings "
                "that subscribe to it with --config"
            )
        detected: str | None = format_name
        if format_name == "json" and not options.format:
            lines = islice(split_lines(file, options), _DETECTION_LINES)
            formats = (detect_json_format(parse_json(line.payload)) for line in lines)
            detected = next(filter(None, formats), None)
        matching = [
            entry for entry in subscriptions if entry.format == detected and not entry.paths
        ]
        if not matching and format_name == "json":
            matching = [entry for entry in subscriptions if entry.paths]
        if len({entry.model_dump_json(exclude={"topic"}) for entry in matching}) > 1:
            topics = ", ".join(quote_text(entry.topic) for entry in matching[:5])
            raise InputError(
                f"{file.location} could belong to any of the subscriptions {topics}. Pass --topic "
                "with a topic that one of them matches"
            )
        if not matching and detected == "ccsds":
            raise InputError(
                f"{file.location} is read as CCSDS packets. Pass --config with settings that have "
                "`database` and a subscription with `format: ccsds`"
            )
        if matching or detected is None:
            return next(iter(matching), None)
        return Subscription.model_validate({"format": detected})

    def read_samples(
        self, file: InputPath, subscription: Subscription, source: str
    ) -> Iterator[SourceBlock]:
        """Yield the samples of `file`. `source` applies unless the subscription names another."""
        options = self._options
        if (message_format := MESSAGE_FORMATS.get(subscription.format)) is None:
            raise InputError(f"{file.location}: {subscription.format} cannot be read from a file")
        if subscription.format == "ccsds" and not subscription.time.fields:
            raise InputError(
                f"{file.location}: a file has no times of receipt, so the subscription needs "
                "time.fields, such as `time: {fields: {SECONDS: s, FINE: fraction}}`"
            )
        subscription = self._apply_options(file, subscription)
        counted_rejects: dict[str, tuple[Reject, int]] = {}  # The first and the count, by reason.
        decoder = Decoder(self._settings.model_copy(update={"subscriptions": [subscription]}))
        router = _TopicRouter(file, subscription, source, options)
        is_unit_assumed = message_format.has_time_setting and not (
            subscription.time.unit or subscription.time.epoch
        )
        for batch in batched(
            message_format.split_file(file, options), _BATCH_MESSAGES, strict=False
        ):
            # The time of receipt carries the row number through the decoder.
            messages = [RawMessage(router.get_topic(row), row.payload, row.number) for row in batch]
            result = decoder.decode(messages)
            for reject in result.rejects:
                if message_format.is_binary and reject.reason in _COUNTED_PACKET_REASONS:
                    first, count = counted_rejects.get(reject.reason, (reject, 0))
                    counted_rejects[reject.reason] = first, count + 1
                else:
                    self._report_reject(file, reject, message_format)
            for name, samples in result.samples.items():
                if options.includes_source(name):
                    yield SourceBlock(
                        name,
                        self._select_samples(file, batch, samples, message_format, is_unit_assumed),
                    )
        for reason, (first, count) in counted_rejects.items():
            text = f"{count:,} {reason}, first at packet {first.received_at}: {first.detail}"
            self._diagnostics.add_note(reason, f"{file.location}: {text}")

    def _apply_options(self, file: InputPath, subscription: Subscription) -> Subscription:
        options, message_format = self._options, MESSAGE_FORMATS[subscription.format]
        update: dict[str, object] = {}
        if not options.topic:
            templates = find_placeholders(f"{subscription.source} {subscription.channel}")
            if missing := set(templates) & set(find_placeholders(subscription.topic)) - {
                "source",
                "channel",
            }:
                raise InputError(
                    f"{file.location} has no topic to supply {{{min(missing)}}}. Pass --topic with "
                    f"a topic that matches {quote_text(subscription.topic)}"
                )
            update["topic"] = _FILE_TOPIC
            if options.name and not find_placeholders(subscription.source or ""):
                update["source"] = None
        if options.source_column and message_format.has_tags:
            update["source"] = f"{{{options.source_column}}}"
        if message_format.has_time_setting and (options.time_unit or options.epoch):
            time = subscription.time.model_dump(exclude_none=True)
            time |= {"unit": options.time_unit} if options.time_unit else {}
            time |= {"epoch": options.epoch} if options.epoch else {}
            try:
                update["time"] = TimestampSettings.model_validate(time)
            except ValueError:
                raise InputError(
                    f"for {file.location}, --time-unit must be one of {', '.join(_TIME_UNITS)}, "
                    "and --epoch like 2000-01-01T12:00:00Z"
                ) from None
        return subscription.model_copy(update=update)

    def _report_reject(
        self, file: InputPath, reject: Reject, message_format: MessageFormat
    ) -> None:
        if reject.reason == "not_finite":
            return  # The decoder only counts these; it returns their samples.
        if reject.reason in _SKIPPED_VALUE_REASONS:
            self._diagnostics.add_note("values", f"{file.location}: skipped: {reject.detail}")
            return
        problem, _, hint = reject.detail.partition("; with `time: {unit: ")
        has_advice = hint and message_format.has_time_setting
        advice = f"Pass --time-unit {hint.partition('}')[0]}" if has_advice else None
        problem = f"{message_format.quote_payload(reject.payload)}: {problem}"
        if message_format.is_binary and reject.reason == "malformed":
            problem += "; the rest of the file cannot be read"
        self._diagnostics.report_bad_rows(file.location, reject.received_at, problem, 1, advice)

    def _select_samples(
        self,
        file: InputPath,
        batch: tuple[Message, ...],
        samples: Samples,
        message_format: MessageFormat,
        is_unit_assumed: bool,
    ) -> Samples:
        """Return the requested samples, without the row numbers. Report unusable timestamps."""
        assert samples.received is not None
        keep = np.array([*map(self._options.includes_channel, samples.names)])[samples.channel]
        is_untimed = samples.flags & NO_TIMESTAMP != 0
        is_early = ~is_untimed & (samples.time < MIN_UNIX_TIME) & is_unit_assumed
        for is_bad, problem, advice in (
            (is_untimed, "has no timestamp", None),
            (
                is_early,
                "has a time before 1990, so it may count from another epoch in any unit",
                "Pass --time-unit s, ms, us or ns, and --epoch if it does not count from 1970",
            ),
        ):
            if len(rows := np.unique(samples.received[is_bad])):
                text = message_format.quote_payload(dict(batch)[rows[0]])
                self._diagnostics.report_bad_rows(
                    file.location, rows[0], f"{text} {problem}", len(rows), advice
                )
                keep &= ~is_bad
        return replace(samples[keep], received=None)


class _TopicRouter:
    """Supplies each message's topic, which a file does not have.

    Live, the topic distinguishes the senders of default JSON packets. A file needs an extra key for
    that, which the decoder would ignore, so its value is put into the topic.
    """

    def __init__(
        self, file: InputPath, subscription: Subscription, source: str, options: ReadOptions
    ) -> None:
        self._file, self._source, self._options = file, source, options
        self._has_packets = subscription.format == "json" and not subscription.paths
        self._default_topic = options.topic or f"archive/{escape_level(source)}"
        self._first_values: dict[tuple[str, str], str] = {}  # By topic and key.

    def get_topic(self, message: Message) -> str:
        if not self._has_packets:
            return self._default_topic
        document = parse_json(message.payload)
        packets = document if isinstance(document, list) else [document]
        topics = {
            self._route_packet(message, packet) for packet in packets if isinstance(packet, dict)
        }
        if len(topics) > 1:
            raise InputError(
                f"{self._file.location}, row {message.number}: one list has packets of several "
                "series. Write one packet per line"
            )
        return topics.pop() if topics else self._default_topic

    def _route_packet(self, message: Message, packet: dict[str, object]) -> str:
        options, topic = self._options, self._default_topic
        extras = {
            key: value
            for key, value in packet.items()
            if key not in Packet.__struct_fields__ and key not in options.skip_column
        }
        if extras and not options.topic:
            keys = [options.source_column] if options.source_column else SOURCE_HEADERS.split()
            source = next((extras.pop(key) for key in keys if key in extras), self._source)
            tags = [
                f"{key}={extras.pop(key)}" for key in sorted(options.tag_column) if key in extras
            ]
            topic = "/".join(["archive", *map(escape_level, (str(source), *tags))])
        for key, value in extras.items():
            is_text = isinstance(value, str) and not is_timestamp(value)
            if not is_text and not is_identifier_header(key, has_text=False):
                continue
            if (first := self._first_values.setdefault((topic, key), str(value))) != str(value):
                argument = shlex.quote(key)
                raise InputError(
                    f"{self._file.location}, row {message.number}: the key {quote_text(key)} has "
                    f"{quote_text(value)} as well as {quote_text(first)}, so it may distinguish "
                    f"several series. {'In place of --topic, pass' if options.topic else 'Pass'} "
                    f"--source-column {argument} if it names the spacecraft, --tag-column "
                    f"{argument} if it names a packet or a component, or --skip-column {argument} "
                    "to merge them"
                )
        return topic
