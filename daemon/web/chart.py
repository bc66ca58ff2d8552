"""An episode's channels and scores, downsampled for display.

Times in a `Chart` are Unix milliseconds. All others are nanoseconds.
"""

import msgspec
import numpy as np

from midwatch.daemon.web.series import MILLISECOND, ChannelSeries, Downsampler, read_channel_series
from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace
from midwatch.engine.times import DAY, SECOND, parse_time

MAX_CHANNELS = 6
_MIN_CONTEXT_STEPS = 360  # Grid steps shown before the episode.
_MAX_CHART_DURATION = 30 * DAY


class ScoreSeries(msgspec.Struct):
    detector: str
    time: list[float]
    score: list[float]
    threshold: list[float]


class Chart(msgspec.Struct):
    start: float
    end: float
    channels: list[ChannelSeries]
    scores: list[ScoreSeries]  # The episode's own detector comes first.


def build_chart(
    proxy: ServiceProxy,
    episode: EpisodeMessage,
    zoom: int,
    start: int | None = None,
    end: int | None = None,
) -> Chart:
    """Chart `episode`, from `start` to `end` if both are given.

    Otherwise each increment of `zoom` doubles the time shown around it.
    """
    source = proxy.get_source_status(episode.source)
    if start is None or end is None:
        step = source.step or 10 * SECOND
        start, end = _choose_time_range(proxy, episode, step, source.time, zoom)
    channels = read_channel_series(proxy, source, episode.channels[:MAX_CHANNELS], start, end)
    scores = [
        _build_score_series(trace, start, end)
        for trace in proxy.read_traces(episode.source, start, end + 1)
        if np.isfinite(trace.score).any()
    ]
    scores.sort(key=lambda series: series.detector != episode.detector)
    return Chart(start / MILLISECOND, end / MILLISECOND, channels, scores)


def _choose_time_range(
    proxy: ServiceProxy, episode: EpisodeMessage, step: int, latest_time: int | None, zoom: int
) -> tuple[int, int]:
    episode_start, detected_at, episode_end = map(
        parse_time, (episode.start, episode.detected_at, episode.end)
    )
    # Of a very long episode, only the beginning is shown.
    episode_end = min(max(episode_end, detected_at), episode_start + _MAX_CHART_DURATION // 4)
    base_context = max(episode_end - episode_start, _MIN_CONTEXT_STEPS * step)

    def has_earlier_samples(context: int) -> bool:
        start = episode_start - min(context, _MAX_CHART_DURATION // 2)
        end = episode_start - base_context // 4
        return any(map(len, proxy.read_history(episode.source, episode.channels[:1], start, end)))

    # A source that sends only during passes may have no samples in the last few hours.
    candidates = (base_context, 4 * base_context, 16 * base_context)
    context = next(filter(has_earlier_samples, candidates), base_context)
    context = min(round(context * 2.0**zoom), _MAX_CHART_DURATION // 2)
    if zoom < 0:
        episode_end = max(detected_at, min(episode_end, episode_start + 2 * context))
    end = episode_end + min(context, round(base_context * 2.0**zoom)) // 2
    if latest_time is not None and episode_end <= latest_time:
        end = min(end, latest_time + max(context // 20, SECOND))
    return episode_start - context, end


def _build_score_series(trace: ScoreTrace, start: int, end: int) -> ScoreSeries:
    rows = np.flatnonzero(np.isfinite(trace.score))
    rows = rows[np.argsort(trace.time[rows], kind="stable")]
    downsampler = Downsampler(start, end)
    downsampler.add_block(trace.time[rows], trace.score[rows], trace.threshold[rows])
    return ScoreSeries(trace.detector, *downsampler.build_columns(2))
