"""The sections on episodes: those open at the end of the interval, and those that ended in it."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from midwatch.daemon.handover.actions import describe_action
from midwatch.daemon.handover.document import Section
from midwatch.daemon.handover.records import DatedMessage, Records
from midwatch.daemon.handover.tables import MAX_TABLE_ROWS, build_section, format_minute
from midwatch.engine.message import SEVERITIES, EpisodeMessage
from midwatch.engine.times import MINUTE, parse_time

_LATE_REPORT_DELAY = 10 * MINUTE  # Beyond this, the time of reporting is shown too.
_MAX_ACTIONS_PER_EPISODE = 3  # The latest. The section on actions has them all.
_HEADERS = ["Detected", "Source", "Severity", "Episode", "State"]
_OUTCOMES = {
    "recovered": "Recovered",
    "new_level": "Settled at a new level",
    "no_data": "Closed without data",
}


class EpisodeSelection(NamedTuple):
    open: list[EpisodeMessage]  # Active at the end of the interval, as they were then.
    others: list[EpisodeMessage]
    new: list[EpisodeMessage]  # Those of both lists that were detected or reported in the interval.


def select_episodes(records: Records) -> EpisodeSelection:
    """An episode is in the interval by its telemetry time, or by when a message was recorded."""
    is_current = records.end >= records.now
    active = {item.episode_id: item for item in records.active_episodes} if is_current else {}
    others, new = [], []
    for messages in records.episodes:
        known = [message for time, message in messages if time <= records.end]
        episode = known[-1] if known else messages[-1].message
        times = [time for time, _ in messages] + [parse_time(episode.detected_at)]
        is_inside = [records.start <= time <= records.end for time in times]
        if is_inside[0] or is_inside[-1]:
            new.append(episode)
        if not is_current and known and episode.is_active:
            active[episode.episode_id] = episode
        elif episode.episode_id not in active and (
            any(is_inside) or times[-1] < records.start <= parse_time(episode.end)
        ):
            others.append(episode)
    return EpisodeSelection(list(active.values()), others, new)


def build_episode_sections(records: Records, selection: EpisodeSelection) -> list[Section]:
    first_messages = {messages[0].message.episode_id: messages[0] for messages in records.episodes}
    actions = defaultdict(list)
    for record in records.actions:
        if record.at <= records.end:
            actions[record.details.episode_id].append(record)

    def build_table(title: str, episodes: Sequence[EpisodeMessage], empty_text: str) -> Section:
        rows = [
            [
                _describe_detection(episode, first_messages.get(episode.episode_id)),
                episode.source,
                episode.severity,
                f"{episode.summary}\n{episode.episode_id}",
                "\n".join(
                    [
                        _describe_state(episode),
                        *(
                            f"{record.who} {describe_action(record)}"
                            + (f": {record.why}" if record.why else "")
                            for record in actions[episode.episode_id][-_MAX_ACTIONS_PER_EPISODE:]
                        ),
                    ]
                ),
            ]
            for episode in episodes[:MAX_TABLE_ROWS]
        ]
        return build_section(title, _HEADERS, rows, empty_text, total_count=len(episodes))

    def sort_by_urgency(episodes: Sequence[EpisodeMessage]) -> list[EpisodeMessage]:
        return sorted(
            sorted(episodes, key=attrgetter("detected_at")),
            key=lambda item: (not item.is_unanswered, -SEVERITIES.index(item.severity)),
        )

    # If the table is truncated, the most urgent are the ones that remain.
    others = sort_by_urgency(selection.others)
    others[:MAX_TABLE_ROWS] = sorted(others[:MAX_TABLE_ROWS], key=attrgetter("detected_at"))
    return [
        build_table("Open episodes", sort_by_urgency(selection.open), "No episode was open."),
        build_table("Other episodes", others, "There were none."),
    ]


def _describe_detection(episode: EpisodeMessage, first: DatedMessage | None) -> str:
    lines = [format_minute(episode.detected_at)]
    if first and abs(first.time - parse_time(episode.detected_at)) > _LATE_REPORT_DELAY:
        lines.append(f"reported {format_minute(first.time)}")
    return "\n".join([*lines, "playback"] if episode.playback else lines)


def _describe_state(episode: EpisodeMessage) -> str:
    if episode.close_reason:
        condition = f"{_OUTCOMES[episode.close_reason]}; last alarm {format_minute(episode.end)}"
    else:
        condition = "In alarm" if episode.in_alarm else "Not in alarm"
    flags = ["acknowledged"] * episode.acknowledged + ["shelved"] * episode.shelved
    response = " and ".join(flags) or ("UNANSWERED" if episode.is_active else "not acknowledged")
    return f"{condition}; {response}."
