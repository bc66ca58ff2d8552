"""Scores recorder dumps at their own timestamps, on a copy of the live stream's detector state.

Until the live stream has a grid, each dump continues from the state that the previous one left.
"""

from collections.abc import Mapping

import msgspec

from midwatch.engine.pipeline.stream import Stream, StreamState
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.encoded_batch import EncodedBatch


class PlaybackState(msgspec.Struct):
    stream: StreamState | None = None  # None between dumps, once the live stream has a grid.


class PlaybackScorer:
    def __init__(self, settings: EngineSettings, live: Stream, state: PlaybackState) -> None:
        self._settings = settings
        self._live = live
        self._state = state
        self._stream = None if state.stream is None else live.create_playback_stream(state.stream)

    def score_batch(self, batch: EncodedBatch, thresholds: Mapping[str, float]) -> None:
        stream = self._stream
        if (
            stream is None
            or batch.time[0] < (stream.grid.newest_timestamp or batch.time[0])
            or self._live.grid.step not in (0, stream.grid.step)
        ):
            stream = self._start_dump()
        grid = stream.grid
        for rows in grid.iterate_rows(grid.prepare_batch(batch, self._settings.time.step)):
            stream.score_rows(rows, thresholds)
        stream.score_rows(grid.close(), thresholds)

    def end_dump(self) -> None:
        if self._stream is not None:
            self._stream.close_episodes()
            if self._live.grid.step:
                self._state.stream = self._stream = None

    def rebuild_online_state(self) -> None:
        """Give a dump in progress the live stream's online state if it has lost its own."""
        if self._stream is not None:
            self._stream.adopt_online_state(self._live)

    def discard_fitted_state(self) -> None:
        """Drop the state of the previous bundle, and add any columns that the next one reads."""
        if self._stream is not None:
            self._stream.discard_fitted_state()
            self._stream.grid.extend_width(self._live.grid.width)

    def _start_dump(self) -> Stream:
        self.end_dump()
        self._state.stream = (self._stream or self._live).fork_state(self._live.epoch)
        self._stream = self._live.create_playback_stream(self._state.stream)
        return self._stream
