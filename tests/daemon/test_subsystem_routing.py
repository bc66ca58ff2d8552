"""Episodes are routed by subsystem."""

import pytest

from midwatch.daemon.mqtt.messages import format_episode_topic
from midwatch.daemon.settings.schema import Settings
from support.http_receivers import Receiver, make_bridge, make_message


@pytest.mark.parametrize(("subsystem", "level"), [("EPS/PCU", "EPS%2FPCU"), (None, "none")])
def test_the_episode_topic_has_one_level_for_the_subsystem(subsystem, level):
    settings = Settings(alerts={"topics": {"episodes": "alerts/{subsystem}/episodes"}})
    topic = format_episode_topic(settings, make_message(subsystem=subsystem), "")
    assert topic == f"alerts/{level}/episodes"


def test_a_bridge_sends_only_its_subsystems_and_alertmanager_gets_a_label():
    with Receiver() as receiver:
        bridge = make_bridge("alertmanager", receiver.url, subsystems=["EPS*", "none"])
        for subsystem in ("EPS/PCU", "TCS", None):
            bridge.send(make_message(episode_id=str(subsystem), subsystem=subsystem))
        bridge.close()
    labels = [request.decode_json()[0]["labels"] for request in receiver.requests]
    assert [item.get("subsystem") for item in labels] == ["EPS/PCU", None]
