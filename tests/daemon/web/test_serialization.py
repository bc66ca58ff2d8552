import msgspec
import pytest

from midwatch.daemon.runtime import status as daemon_status
from midwatch.daemon.web.serialization import to_document
from midwatch.engine import actions, status
from midwatch.engine.models.bundle import Manifest
from midwatch.engine.times import SECOND, Interval, Timestamp

ONE_SECOND = "1970-01-01T00:00:01Z"


class Child(msgspec.Struct, tag_field="kind", tag="child"):
    created: Timestamp = msgspec.field(name="when")
    expires: Timestamp | msgspec.UnsetType = msgspec.UNSET


class Parent(msgspec.Struct):
    time: int
    counts: dict[str, int]
    period: Interval | None
    deadline: Timestamp | None
    history: list[Timestamp]
    children: tuple[Child, ...]


def test_times_are_formatted_by_type_and_not_by_name():
    children = (Child(SECOND), Child(SECOND, SECOND))
    assert to_document(Parent(5, {"start": 7}, SECOND // 2, None, [SECOND], children)) == {
        "time": 5,
        "counts": {"start": 7},
        "period": 0.5,
        "deadline": None,
        "history": [ONE_SECOND],
        "children": [
            {"kind": "child", "when": ONE_SECOND},
            {"kind": "child", "when": ONE_SECOND, "expires": ONE_SECOND},
        ],
    }


@pytest.mark.parametrize(
    ("struct_type", "expected_keys"),
    [
        (status.ChannelStatus, {"time"}),
        (status.SourceStatus, {"time", "heard_at", "model_data_end", "next_fit"}),
        (actions.Shelve, {"at", "start", "until"}),
        (actions.Mark, {"at"}),
        (Manifest, {"data_start", "data_end"}),
        (daemon_status.Problem, {"since"}),
        (daemon_status.DaemonStatus, {"started_at", "now"}),
        (daemon_status.RejectRecord, {"at"}),
        (daemon_status.AuditRecord, {"at"}),
        (daemon_status.AuditDetails, {"start", "until"}),
        (daemon_status.ModelRecord, {"stored_at"}),
    ],
)
def test_api_times_are_sent_as_rfc_3339(struct_type, expected_keys):
    document = to_document(struct_type(**dict.fromkeys(struct_type.__struct_fields__, SECOND)))
    assert {key for key, value in document.items() if value == ONE_SECOND} == expected_keys
