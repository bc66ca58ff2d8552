"""Plays files of space packets unchanged, on the topic of their subscription."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched, islice

import numpy as np

from midwatch.backtest.archives import Archive
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.file_names import list_archive_files
from midwatch.backtest.archives.files import InputPath, unpack_path
from midwatch.backtest.archives.messages.formats import has_packets
from midwatch.cli.play.packets import list_candidate_topics
from midwatch.daemon.payloads.ccsds.reader import iterate_packets
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.settings.schema import Settings
from midwatch.detectors.protocol import Ints
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_TIMESTAMP, PLAYBACK
from midwatch.engine.times import SECOND

_BATCH_PACKETS = 4096
_MAX_PAYLOAD_BYTES = 2**16  # Even with a value in every bit, the decoder accepts such a message.


def open_packet_player(archive: Archive, settings: Settings) -> PacketPlayer | None:
    """Return None unless `archive` is the unfiltered packets of one source."""
    options = archive.options
    if len(archive.sources) > 1 or options.source or options.channel or options.skip_channel:
        return None
    if not all(has_packets(file, options) for file in _iterate_files(archive)):
        return None
    return PacketPlayer(archive, settings)


def _iterate_files(archive: Archive) -> Iterator[InputPath]:
    with ExitStack() as cleanup:
        root = cleanup.enter_context(unpack_path(archive.path))
        for entry in list_archive_files(root, archive.options, Diagnostics(), cleanup):
            yield entry.file


class PacketPlayer:
    def __init__(self, archive: Archive, settings: Settings) -> None:
        self._archive, self._decoder = archive, Decoder(settings)
        self._max_payload_bytes = min(int(settings.payloads.max_size), _MAX_PAYLOAD_BYTES)
        self._source = archive.sources[0]
        probe = list(islice(self._iterate_packets(), _BATCH_PACKETS))
        for topic in list_candidate_topics(self._source, settings):
            self.topic = topic
            if self._decode_times(probe)[1].any():
                return
        raise InputError(f"no subscription takes packets of the source {quote_text(self._source)}")

    def iterate_due_payloads(self, speed: float, batch_size: int) -> Iterator[tuple[bytes, int]]:
        """Yield each message when it is due, with the number of samples in it."""
        origin, start_time = self._archive.get_time_range(self._source)[0], time.monotonic()
        pending: list[bytes] = []
        pending_bytes = pending_samples = 0
        for packets in batched(self._iterate_packets(), _BATCH_PACKETS, strict=False):
            times, counts = self._decode_times(packets)
            for packet, timestamp, count in zip(
                packets, times.tolist(), counts.tolist(), strict=True
            ):
                due_at = (
                    start_time + (timestamp - origin) / SECOND / speed if speed and count else 0
                )
                if pending and (
                    due_at > time.monotonic()
                    or len(pending) >= batch_size
                    or pending_bytes + len(packet) > self._max_payload_bytes
                ):
                    yield b"".join(pending), pending_samples
                    pending, pending_bytes, pending_samples = [], 0, 0
                while (delay := due_at - time.monotonic()) > 0:
                    time.sleep(min(delay, 60))
                pending.append(packet)
                pending_bytes += len(packet)
                pending_samples += count
        yield b"".join(pending), pending_samples

    def _iterate_packets(self) -> Iterator[bytes]:
        """Omit a file's truncated last packet, which would swallow the start of the next file."""
        for file in _iterate_files(self._archive):
            with file.open() as stream:
                for packet in iterate_packets(stream):
                    if len(packet) == 7 + int.from_bytes(packet[4:6]):
                        yield packet

    def _decode_times(self, packets: Sequence[bytes]) -> tuple[Ints, Ints]:
        """Return each packet's timestamp, and how many timed samples it has."""
        # The time of receipt carries each packet's index through the decoder.
        messages = [RawMessage(self.topic, packet, index) for index, packet in enumerate(packets)]
        times, counts = np.zeros((2, len(packets)), np.int64)
        if samples := self._decoder.decode(messages).samples.get(self._source):
            samples = samples[samples.flags & (NO_TIMESTAMP | PLAYBACK) == 0]
            assert samples.received is not None
            times[samples.received] = samples.time
            counts += np.bincount(samples.received, minlength=len(packets))
        return times, counts
