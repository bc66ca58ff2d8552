"""A Sparkplug node's session: whether its aliases can be trusted, and when to request a rebirth.

| Event                 | Effect                                                               |
|-----------------------|----------------------------------------------------------------------|
| NBIRTH                | Starts a session. Every earlier alias and device is dropped          |
| DBIRTH                | Replaces the device's aliases                                        |
| DDEATH, NDEATH        | The aliases are void until the next birth                            |
| A gap in `seq`        | It may hide a birth: request one, and suspend the aliases until then |
| Data without a birth  | Request one                                                          |
"""

from typing import Any

from midwatch.daemon.payloads.aliases import DeviceClock, SenderState
from midwatch.daemon.payloads.messages import RawMessage, RebirthRequest
from midwatch.daemon.payloads.sparkplug_schema import Payload
from midwatch.engine.times import LATEST, MINUTE, SECOND

SESSION_METRIC = "bdSeq"
_SEQUENCE_MODULUS = 256  # Of `seq` and of `bdSeq`.
_BOOLEAN_DATA_TYPE = 11
_MIN_REBIRTH_INTERVAL = MINUTE
_REBIRTH_TIMEOUT = 5 * SECOND  # Some nodes ignore the request. Their aliases are then used again.
# A device's clock follows a timestamp that is further back than this, so that one far-future
# timestamp does not hold it.
_MAX_METRIC_SKEW = MINUTE


def create_rebirth_request(command_topic: str, now: int) -> RebirthRequest:
    command = Payload(timestamp=now // 10**6)
    command.metrics.add(
        name="Node Control/Rebirth", datatype=_BOOLEAN_DATA_TYPE, boolean_value=True
    )
    return RebirthRequest(command_topic, command.SerializeToString())


def start_session(sender: SenderState, birth: Any) -> None:
    sender.session_id = find_session_id(sender, birth)
    sender.online_devices, sender.clocks = set(), {}
    sender.sequence_number = sender.suspended_until = None
    sender.has_sequence_gap = False


def find_session_id(sender: SenderState, message: Any) -> int | None:
    """Return the `bdSeq` in `message`, which may give it by name or by alias."""
    table = sender.tables.get("", {})
    for metric in message.metrics:
        definition = table.get(metric.alias) if metric.HasField("alias") else None
        if (metric.name or (definition and definition.name)) == SESSION_METRIC:
            return int(metric.long_value or metric.int_value)
    return None


def is_current_death(sender: SenderState, session_id: int | None) -> bool:
    """Return False for the will of another connection, such as one that the node has replaced.

    The next `bdSeq` counts too. Either that session's birth was lost, or the node increments
    `bdSeq` before an orderly disconnect, as pysparkplug does.
    """
    if session_id is None or sender.session_id is None:
        return True
    return (session_id - sender.session_id) % _SEQUENCE_MODULUS <= 1


def record_sequence(sender: SenderState, message: Any, queued: bool) -> None:
    if not message.HasField("seq"):
        return
    previous = sender.sequence_number
    step = 1 if previous is None else (message.seq - previous) % _SEQUENCE_MODULUS
    if step != 1 and (previous or message.seq):  # Some nodes send 0 in every message.
        if (queued or not step) and message.timestamp <= sender.payload_timestamp_ms:
            return  # A redelivery.
        sender.has_sequence_gap = True
    sender.sequence_number, sender.payload_timestamp_ms = message.seq, message.timestamp


def try_rebirth(sender: SenderState, now: int) -> bool:
    """Return True, and record the request, if the rate limit allows one at `now`."""
    requested_at = sender.rebirth_requested_at
    if requested_at is not None and abs(now - requested_at) < _MIN_REBIRTH_INTERVAL:
        return False
    # If it is still set, the node ignored an earlier request, and waiting would only lose data.
    if sender.has_sequence_gap and sender.suspended_until is None:
        sender.suspended_until = now + _REBIRTH_TIMEOUT
    sender.rebirth_requested_at, sender.has_sequence_gap = now, False
    return True


def are_aliases_suspended(sender: SenderState, now: int) -> bool:
    until = sender.suspended_until
    return until is not None and 0 < until - now <= _REBIRTH_TIMEOUT


def record_timestamp(sender: SenderState, device: str, timestamp: int, received_at: int) -> None:
    clock = sender.clocks.get(device)
    if not (clock and 0 < clock.timestamp - timestamp <= _MAX_METRIC_SKEW):
        sender.clocks[device] = DeviceClock(timestamp, received_at)


def estimate_death_time(sender: SenderState, device: str, death: RawMessage) -> int | None:
    """Return the time of `death` on the device's own clock, or None if it sends no timestamps.

    An NDEATH is an MQTT will, written at connection, so its own timestamp is too early.
    """
    if not (clock := sender.clocks.get(device)):
        return None
    if death.queued or clock.received_at is None:
        return max(other.timestamp for other in sender.clocks.values())
    return min(clock.timestamp + max(death.received_at - clock.received_at, 0), LATEST)
