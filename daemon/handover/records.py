"""What a report is built from, and the queries that read it from the database."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from midwatch.daemon.runtime.status import AuditRecord
from midwatch.daemon.store.condition_log import ConditionKind
from midwatch.engine.advisories.message import AdvisoryMessage, AdvisorySeries
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.status import SourceStatus
from midwatch.engine.times import format_time, parse_time

type RowQuery = Callable[..., Iterable[Any]]  # Takes SQL and its parameters.


class DatedMessage(NamedTuple):
    time: int  # When it was recorded; if that is unknown, its telemetry time.
    message: EpisodeMessage


class ConditionPeriod(NamedTuple):
    source: str
    kind: ConditionKind
    text: str
    start: int
    end: int | None  # None if it still holds.


@dataclass(frozen=True, kw_only=True)
class Records:
    """Limited to the report's sources. Episodes and actions may lie outside its interval."""

    start: int
    end: int  # Not after `now`.
    now: int
    instance: str
    statuses: Sequence[SourceStatus]
    active_episodes: Sequence[EpisodeMessage]
    episodes: Sequence[Sequence[DatedMessage]]  # The messages of each, oldest first.
    actions: Sequence[AuditRecord]  # Oldest first.
    conditions: Sequence[ConditionPeriod]
    advisories: Sequence[AdvisoryMessage]
    get_advisory_series: Callable[[AdvisoryMessage], AdvisorySeries]


def read_episodes(query_rows: RowQuery, start: int, now: int) -> list[list[DatedMessage]]:
    """Return the messages of every episode but those that had ended for good before `start`.

    A message that is newer than every row of `change_times` is from the last second.
    """
    sql = (
        "SELECT message, number > (SELECT coalesce(max(number), 0) FROM change_times),"
        " (SELECT time FROM change_times WHERE change_times.number >= changes.number"
        " ORDER BY change_times.number LIMIT 1) FROM changes WHERE "
    )
    decoder = msgspec.json.Decoder(EpisodeMessage)
    # Comparing only the date and time of day avoids parsing, and errs towards inclusion.
    start_text = format_time(start)[:19]
    episode_ids = []
    last_messages = sql + "number IN (SELECT max(number) FROM changes GROUP BY episode_id)"
    for encoded, is_newest, time in query_rows(last_messages):
        message = decoder.decode(encoded)
        is_recent = is_newest or (time is not None and time >= start)
        if is_recent or message.is_active or max(message.detected_at, message.end) >= start_text:
            episode_ids.append(message.episode_id)
    episodes: dict[str, list[DatedMessage]] = defaultdict(list)
    sql += "episode_id IN (SELECT value FROM json_each(?)) ORDER BY number"
    for encoded, is_newest, time in query_rows(sql, msgspec.json.encode(episode_ids).decode()):
        message = decoder.decode(encoded)
        if is_newest:
            time = now
        elif time is None:
            time = max(parse_time(message.detected_at), parse_time(message.end))
        episodes[message.episode_id].append(DatedMessage(min(time, now), message))
    return list(episodes.values())


def read_conditions(query_rows: RowQuery, start: int, end: int) -> list[ConditionPeriod]:
    sql = (
        "SELECT source, kind, text, start_time, end_time FROM conditions"
        " WHERE (start_time <= ?2 OR kind = 'first_start') AND coalesce(end_time, ?1) >= ?1"
        " ORDER BY start_time, number"
    )
    return [ConditionPeriod(*row) for row in query_rows(sql, start, end)]
