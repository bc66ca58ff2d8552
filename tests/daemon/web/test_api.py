import re
from datetime import UTC, datetime, timedelta

import pytest

from midwatch.daemon.web.app import build_app
from support.console_harness import PROJECT_ROOT, START_SECONDS, send_request
from support.harness import wait_until


def test_acknowledgement_is_published_and_audited(console):
    episode = console.open_episode()
    path = f"episodes/{episode['episode_id']}/acknowledge"
    assert console.post_action(path, notification=episode["notification"] - 1).status == 409
    assert console.get_actions(episode) == []
    assert console.post_action(path, why="seen", notification=episode["notification"]).status == 200
    console.wait_until_published(episode, acknowledged=True)
    (entry,) = console.get_actions(episode)
    assert (entry["action"], entry["who"], entry["why"]) == ("acknowledge", "tester", "seen")
    assert abs(datetime.fromisoformat(entry["at"]) - datetime.now(UTC)) < timedelta(minutes=5)
    assert entry in console.get("audit")["actions"]


def test_shelving_is_refused_after_an_escalation(console):
    episode = console.open_episode()
    path, notification = f"episodes/{episode['episode_id']}/shelve", episode["notification"]
    assert console.post_action(path, duration="1h", notification=notification - 1).status == 409
    assert console.get_actions(episode) == []
    assert console.post_action(path, duration="1h", notification=notification).status == 200
    console.wait_until_published(episode, shelved=True)


def test_a_shelf_expires_by_itself(console):
    episode = console.open_episode()
    assert (
        console.post_action(f"episodes/{episode['episode_id']}/shelve", duration="1s").status == 200
    )
    wait_until(
        lambda: len(console.get_published_messages(episode["source"])) == 3, "the shelf to expire"
    )
    assert [
        message["shelved"] for message in console.get_published_messages(episode["source"])
    ] == [False, True, False]


def test_a_window_shelves_only_its_channels_and_only_in_its_time(console):
    source = console.open_episode()["source"]
    console.harness.send(source, START_SECONDS + 1860, volts_a=28, volts_b=28)
    wait_until(lambda: console.get(f"status?source={source}")["sources"][0]["channel_count"] == 4)
    tomorrow = f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%d %H:%M}"
    for window in ({"channels": ["*_a"]}, {"channels": ["*_b"], "start": tomorrow}):
        assert console.post_action("shelves", source=source, duration="1h", **window).status == 200
    console.harness.send(source, START_SECONDS + 1920, volts_a=0, volts_b=0)
    wait_until(lambda: len(console.get_published_messages(source)) == 3)
    episodes = console.get(f"episodes?source={source}")
    assert episodes["unanswered"] == {"WATCH": 0, "WARNING": 0, "CRITICAL": 2}
    order = [(message["channel"], message["shelved"]) for message in episodes["active"]]
    assert order == [("volts_b", False), ("volts", False), ("volts_a", True)]


def test_channel_limit_applies_across_sources(console):
    console.open_episode()
    console.open_episode()
    sources = console.get("status?channels=3")["sources"]
    assert sum(len(source["channels"]) for source in sources) == 3
    assert sum(source["channel_count"] for source in sources) >= 4


@pytest.fixture(scope="module")
def episode(console):
    return console.open_episode()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "duration"),
        ({"duration": "forever"}, "not a duration"),
        ({"duration": "0s"}, "longer than zero"),
        ({"duration": "91d"}, "at most 90 days"),
        ({"duration": "1h", "who": " "}, "who must not be empty"),
        ({"duration": "1h", "why": "x" * 2001}, "why"),
        ({"duration": "1h", "until": "never"}, "unknown field"),
        ({"duration": "1h", "start": "01/02/2030"}, "not a time"),
        ({"duration": "1h", "start": "2001-01-01"}, "already over"),
        ({"duration": "1h", "start": "2149-01-01"}, "days ahead"),
        ({"duration": "1h", "start": "9999-01-01"}, "years 1900 to 2150"),
        ({"duration": "1h", "channels": ["vlots"]}, "matches 'vlots'"),
        ({"duration": "1h", "source": "nobody"}, "nobody"),
    ],
)
def test_invalid_window_is_rejected_with_its_cause(console, episode, body, cause):
    response = console.post_action("shelves", **{"source": episode["source"]} | body)
    assert response.status == 400
    assert cause in response.json["error"]
    assert console.get(f"status?source={episode['source']}")["sources"][0]["shelves"] == []


@pytest.mark.parametrize("body", [b"", b'{"who": "\xff"}', b"[" * 60_000, b'{"who": "\\ud800"}'])
def test_malformed_body_is_rejected(console, episode, body):
    path = f"/api/episodes/{episode['episode_id']}/acknowledge"
    assert (
        send_request(console.port, path, body, Authorization=f"Bearer {console.token}").status
        == 400
    )


def test_oversized_unknown_and_invalid_requests_are_rejected(console, episode):
    assert send_request(console.port, "/api/shelves", b"", Content_Length="70000").status == 413
    assert send_request(console.port, "/api/episodes/none").status == 404
    assert send_request(console.port, "/page/../app.py").status == 404
    assert send_request(console.port, "/api/episodes?limit=-1").status == 400
    assert console.post_action("episodes/none/acknowledge").status == 404
    assert console.post_action(f"episodes/{episode['episode_id']}/unshelve").status == 404
    assert (
        console.post_action(f"episodes/{episode['episode_id']}/mark", verdict="nominal").status
        == 400
    )
    assert "no model" in console.post_action("models/pin", source=episode["source"]).json["error"]
    assert console.get_actions(episode) == []


def test_chart_contains_the_samples_around_the_episode(console, episode):
    (volts,) = console.get(f"episodes/{episode['episode_id']}/chart")["channels"]
    assert (volts["name"], volts["unit"], len(volts["time"])) == ("volts", "V", 31)
    assert (volts["time"][-1], volts["value"][-1]) == ((START_SECONDS + 1800) * 1000, 19.0)


def test_every_route_is_documented():
    manual = (PROJECT_ROOT / "docs" / "api.md").read_text()
    rules = [rule for rule in build_app(None, None).url_map.iter_rules() if "/api/" in rule.rule]
    assert rules
    for rule in rules:
        (method,) = rule.methods - {"HEAD", "OPTIONS"}
        assert f"`{method} {re.sub('<.*?>', 'ID', rule.rule)}`" in manual
