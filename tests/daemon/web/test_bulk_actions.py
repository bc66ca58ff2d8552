import pytest

from support.console_harness import START_SECONDS
from support.harness import wait_until


def get_flags(console, source, flag):
    return {
        episode["channel"]: episode[flag]
        for episode in console.get(f"episodes?source={source}&recent=0")["active"]
    }


@pytest.mark.parametrize(
    ("verb", "flag", "options"),
    [("acknowledge", "acknowledged", {}), ("shelve", "shelved", {"duration": "1h"})],
)
def test_an_episode_that_notified_since_it_was_seen_is_skipped(console, verb, flag, options):
    episodes = console.open_episodes({"volts_a": 23, "volts_b": 23, "volts_c": 23})
    source, ids = episodes[0]["source"], [episode["episode_id"] for episode in episodes]
    seen = {episode["episode_id"]: episode["notification"] for episode in episodes}
    console.harness.send(source, START_SECONDS + 60, volts_b=1)
    wait_until(lambda: len(console.get_published_messages(source)) == 4)
    response = console.post_action(
        f"episodes/{verb}", episodes=ids + ids, notifications=seen, why="eclipse", **options
    ).json
    assert response["episodes"] == [ids[0], ids[2]]
    (skipped,) = response["skipped"]
    assert skipped["episode_id"] == ids[1]
    assert "at notification 2, not 1" in skipped["reason"]
    assert get_flags(console, source, flag) == {"volts_a": True, "volts_b": False, "volts_c": True}
    (record,) = console.get_actions(episodes[0])
    assert (record["action"], record["why"], record["channel"]) == (verb, "eclipse", "volts_a")
    assert record["summary"] == episodes[0]["summary"]


def test_an_invalid_request_changes_nothing(console):
    (episode,) = console.open_episodes({"volts": 23})
    ids = [episode["episode_id"]]
    for body, status in [
        ({"episodes": [*ids, "unknown"]}, 404),
        ({"episodes": []}, 400),
        ({"episodes": ids * 20_001}, 400),
        ({"episodes": ids, "notifications": {"mistyped": 1}}, 400),
    ]:
        assert console.post_action("episodes/acknowledge", **body).status == status
    assert console.get_actions(episode) == []


def test_more_episodes_than_the_cap_on_windows_are_shelved_and_unshelved(console):
    episodes = console.open_episodes({f"volts_{index}": 0 for index in range(1001)})
    source, ids = episodes[0]["source"], [episode["episode_id"] for episode in episodes]
    assert console.post_action("episodes/shelve", episodes=ids, duration="1h").json["skipped"] == []
    assert sum(get_flags(console, source, "shelved").values()) == 1001
    assert console.post_action("episodes/unshelve", episodes=ids[:2]).json["episodes"] == ids[:2]
    assert sum(get_flags(console, source, "shelved").values()) == 999
    assert [record["action"] for record in console.get_actions(episodes[0])] == [
        "unshelve",
        "shelve",
    ]
    (skipped,) = console.post_action("episodes/unshelve", episodes=ids[:1]).json["skipped"]
    assert "no shelf" in skipped["reason"]
