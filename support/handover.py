"""Builds the records of a shift report by hand."""

import math

import msgspec

from midwatch.daemon.handover.records import DatedMessage, Records
from midwatch.daemon.runtime.status import AuditDetails, AuditRecord
from midwatch.engine.advisories.message import AdvisoryMessage, AdvisorySeries
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.times import DAY, HOUR, format_time, parse_time

START = parse_time("2030-03-17 06:00")
END = START + 12 * HOUR


def _fill_struct(struct_type, **values):
    """The required fields that are not in `values` are None."""
    required = [field.name for field in msgspec.structs.fields(struct_type) if field.required]
    return struct_type(**dict.fromkeys(required) | values)


def make_episode(episode_id, detected_at, closed_at=None, delay=0, **values):
    """Return an episode's messages, which were recorded `delay` after their telemetry time."""
    time = format_time(detected_at)
    fields = {"source": "K7", "severity": "WARNING", "summary": "bus_volts is 23.1 V."}
    fields |= {"start": time, "detected_at": time, "end": time, "state": "opened"}
    fields |= {"acknowledged": False, "shelved": False, "in_alarm": True, "playback": False}
    fields |= {"message_id": "", "channels": [], "change": "limit", "detector": ""}
    fields |= {"notification": 1, "incident_id": episode_id, "occurrence_count": 1}
    opened = _fill_struct(EpisodeMessage, episode_id=episode_id, **fields | values)
    messages = [DatedMessage(detected_at + delay, opened)]
    if closed_at is not None:
        closed = msgspec.structs.replace(
            opened, state="closed", close_reason="recovered", end=format_time(closed_at)
        )
        messages.append(DatedMessage(closed_at + delay, closed))
    return messages


def make_action(action, time, **details):
    return AuditRecord(
        at=time, source="K7", action=action, who="FD", why="", details=AuditDetails(**details)
    )


def make_advisory(**values):
    fields = {"source": "K7", "channel": "tank_pressure", "kind": "level", "unit": "bar"}
    fields |= {"summary": "It is falling.", "state": "opened", "acknowledged": False}
    fields |= {"detected_at": "2030-02-20T00:00:00Z", "advisory_id": "a1", "limit": 17.0}
    fields |= {"start": "2030-02-10T00:00:00Z"}
    return _fill_struct(AdvisoryMessage, **fields | values)


def make_records(**values):
    """An episode is active if it has no closing message."""
    days = range(-60, 0)
    series = AdvisorySeries(
        [START + day * DAY for day in days],
        [None if day == -20 else 20 - max(day + 35, 0) / 20 + math.sin(day) / 20 for day in days],
        [20.0] * len(days),
    )
    latest = [messages[-1].message for messages in values.get("episodes", [])]
    fields = {"start": START, "end": END, "now": END, "instance": "midwatch"}
    fields |= dict.fromkeys(("statuses", "episodes", "actions", "conditions", "advisories"), ())
    fields["active_episodes"] = [message for message in latest if message.state != "closed"]
    return Records(get_advisory_series=lambda advisory: series, **fields | values)
