"""Tests against a mock server, whose requests are parsed with the official client's types."""

from yamcs.protobuf._vendor.google.protobuf.json_format import Parse
from yamcs.protobuf.events.events_pb2 import Event
from yamcs.protobuf.events.events_service_pb2 import CreateEventRequest

from support.http_receivers import make_bridge, make_message


def send_messages(receiver, *messages):
    """Send `messages`, and return all events received so far."""
    yamcs = make_bridge("yamcs", f"{receiver.url}/", instance="o/ps")
    for message in messages:
        yamcs.send(message)
    events = [Parse(request.body, CreateEventRequest()) for request in receiver.requests]
    assert {event.severity.upper() for event in events} <= set(Event.EventSeverity.keys())
    return events


def get_alarm_severities(events):
    """Yamcs keeps the latest severity for each source and type, and `info` is normal."""
    latest = {(event.source, event.type): event.severity for event in events}
    return sorted(severity for severity in latest.values() if severity != "info")


def test_an_event_contains_the_episode_and_a_retry_repeats_it_exactly(receiver):
    event, retry = send_messages(receiver, make_message(), make_message())
    assert receiver.requests[0].path == "/api/archive/o%2Fps/events"
    assert event == retry
    assert event.message == 'K/7 "é": volts is 19, below 24.'
    assert event.time.ToJsonString() == make_message().detected_at
    assert (event.extra["value"], event.extra["channels"]) == ("19.0", '["volts"]')


def test_one_episodes_recovery_does_not_clear_another(receiver):
    other = make_message(episode_id="e2", severity="WATCH")
    assert get_alarm_severities(
        send_messages(receiver, make_message(), other, make_message("closed"))
    ) == ["watch"]


def test_an_escalation_replaces_the_alarm(receiver):
    assert (
        len(send_messages(receiver, make_message(), make_message("updated", acknowledged=True)))
        == 1
    )
    escalated = {"severity": "CRITICAL", "notification": 2}
    events = send_messages(receiver, make_message("updated", **escalated))
    assert get_alarm_severities(events) == ["critical"]
    assert events[0].type != events[1].type
    assert get_alarm_severities(send_messages(receiver, make_message("closed", **escalated))) == []


def test_a_new_level_alarms_until_acknowledged_and_a_shelved_episode_does_not(receiver):
    level = {"close_reason": "new_level"}
    assert get_alarm_severities(
        send_messages(receiver, make_message(), make_message("closed", **level))
    ) == ["warning"]
    assert (
        get_alarm_severities(
            send_messages(receiver, make_message("closed", acknowledged=True, **level))
        )
        == []
    )
    assert (
        get_alarm_severities(send_messages(receiver, make_message(episode_id="e2", shelved=True)))
        == []
    )


def test_the_alarm_follows_the_condition_of_an_open_episode(receiver):
    returned = make_message("updated", in_alarm=False)
    assert get_alarm_severities(send_messages(receiver, make_message(), returned)) == []
    events = send_messages(receiver, make_message("updated"))
    assert get_alarm_severities(events) == ["warning"]
    assert len({event.type for event in events}) == 1


def test_an_acknowledged_alarm_returns_when_its_shelf_ends(receiver):
    shelved = make_message("updated", acknowledged=True, shelved=True)
    unshelved = make_message("updated", acknowledged=True)
    events = send_messages(receiver, make_message(), shelved, unshelved)
    assert [event.severity for event in events] == ["warning", "info", "warning"]
