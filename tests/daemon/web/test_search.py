import csv
import io
from urllib.parse import urlencode

import pytest

from midwatch.daemon.web.csv_export import make_csv_response
from support.console_harness import START_SECONDS, send_request
from support.harness import wait_until


@pytest.fixture(scope="module")
def source(console):
    """Three active episodes at 12:26:40 on 2020-09-13, and one half a second later."""
    episodes = console.open_episodes({"volts_eps_a": 1, "volts_aocs": 2, "temp": 99})
    source = episodes[0]["source"]
    console.harness.send(source, START_SECONDS + 0.5, volts_eps_b=3, mode="SAFE")
    wait_until(lambda: len(console.get_published_messages(source)) == 4)
    console.post_action(f"episodes/{episodes[0]['episode_id']}/acknowledge", why="Cell Balancing")
    console.post_action("shelves", source=source, channels=["te*"], duration="1h", who="thermal")
    return source


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"subsystem": "EPS"}, ["volts_eps_a", "volts_eps_b"]),
        ({"subsystem": "none"}, ["temp"]),
        ({"channel": "volts_aocs"}, ["volts_aocs"]),
        ({"channel": "volts"}, []),
        ({"channel": "*_b", "severity": "critical,WARNING"}, ["volts_eps_b"]),
        ({"severity": "WATCH", "text": ""}, ["temp"]),
        ({"text": "eps VOLTS_EPS_A"}, ["volts_eps_a"]),
        ({"from": "2020-09-13T12:26:40.2Z"}, ["volts_eps_b"]),
        ({"to": "2020-09-13 14:26:40+02:00", "subsystem": "EPS"}, ["volts_eps_a"]),
        ({"to": "2020-09-13"}, []),
        ({"status": "unanswered"}, ["volts_aocs", "volts_eps_b"]),
    ],
)
def test_episode_filters_apply_to_every_list(console, source, query, expected):
    query = urlencode(query | {"source": source})
    response = console.get(f"episodes?{query}&include_active=true")
    exported = send_request(console.port, f"/api/episodes.csv?{query}").text
    for episodes in (response["active"], response["recent"], csv.DictReader(io.StringIO(exported))):
        assert sorted(episode["channel"] for episode in episodes) == expected
    assert len(console.get(f"active?{query}")["rows"]) == response["recent_count"] == len(expected)


def test_pages_cover_the_list_once_with_the_newest_first(console, source):
    pages = [
        console.get(f"episodes?source={source}&include_active=true&recent=3&offset={offset}")
        for offset in (0, 3)
    ]
    channels = [episode["channel"] for page in pages for episode in page["recent"]]
    assert (channels[0], len(channels), len(set(channels))) == ("volts_eps_b", 4, 4)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", ["shelve", "acknowledge"]),
        ("limit=1&offset=1", ["acknowledge"]),
        ("subsystem=EPS&severity=CRITICAL&channel=volts_eps_a&text=balancing", ["acknowledge"]),
        ("channel=temp", ["shelve"]),
        ("text=thermal", ["shelve"]),
        ("to=2021-01-01", []),
    ],
)
def test_audit_filters_and_paging(console, source, query, expected):
    actions = console.get(f"audit?source={source}&{query}")["actions"]
    assert [record["action"] for record in actions] == expected


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("episodes?severity=high", 400, "'HIGH'"),
        ("episodes?from=yesterday", 400, "from: 'yesterday' is not a time"),
        ("audit?from=2030-01-02&to=2030-01-01", 400, "is after"),
        ("active?status=open", 400, "status must be one of"),
        ("telemetry?source=SOURCE", 400, "channel"),
        ("telemetry?source=SOURCE&channel=vlots", 404, "no channel 'vlots'"),
        ("telemetry?source=nobody&channel=volts", 404, "no source"),
    ],
)
def test_invalid_query_names_its_cause(console, source, path, status, cause):
    response = send_request(console.port, f"/api/{path.replace('SOURCE', source)}")
    assert (response.status, cause in response.json["error"]) == (status, True)


def test_telemetry_defaults_to_all_history_and_takes_any_interval(console, source):
    path = f"telemetry?source={source}&channel=volts_eps_a&channel=mode"
    response = console.get(path)
    volts, mode = response["channels"]
    assert (volts["time"], volts["value"]) == ([START_SECONDS * 1000], [1])
    assert volts["limits"] == [{"low": 24, "high": 32, "severity": "CRITICAL", "condition": None}]
    assert dict(mode["words"])[mode["value"][0]] == "SAFE"
    assert [episode["channel"] for episode in response["episodes"]] == ["volts_eps_a"]
    assert console.get(f"{path}&from=1900-01-01&to=2149-01-01")["channels"] == [volts, mode]
    assert console.get(f"{path}&from=2021-01-01")["channels"][0]["value"] == []


def test_csv_marks_convertible_text_and_keeps_numbers():
    texts = ["=1+1", " +A1", "-2", "@x", "\tx", "007", "1e5", "3-4", "'quoted"]
    unchanged = ['say "a,b"\nagain', "°C", "2030-03-17T18:00:00Z"]
    response = make_csv_response(
        "a.csv", ["cell"], [{"cell": cell} for cell in (*texts, *unchanged, -2.5)]
    )
    rows = csv.reader(io.StringIO(response.data.decode("utf-8-sig")), quoting=csv.QUOTE_STRINGS)
    assert [cell for (cell,) in rows] == ["cell", *(f"'{text}" for text in texts), *unchanged, -2.5]
