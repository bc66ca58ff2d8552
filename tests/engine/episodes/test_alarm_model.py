"""Random samples, gaps, modes, actions, reloads and restarts, checked against a reference model.

The model knows only the samples, the settings and the published messages.
"""

import random
from collections import Counter

import pytest

from midwatch.engine.actions import Shelve
from midwatch.engine.times import SECOND
from support.source_driver import HOUR, SourceDriver, to_timestamp

STEP_SECONDS = 60
GROUP_WITHIN_SECONDS = HOUR
MAX_RETURN_DELAY_SECONDS = 15 * 60
VALUES = {"volts": [28, 28, 28, 25, 23.9, 22, 5, 33, 90], "amps": [0.5, 0.5, 0.5, 4, 7, 50]}
NORMAL_VALUES = {"volts": 28, "amps": 0.5}


class AlarmModel:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seconds, self.mode, self.volts_low = 0, "SCIENCE", 24
        self.values = dict(NORMAL_VALUES)
        self.normal_sample_counts = Counter()  # Consecutive, by channel.
        self.violated_at = {}  # By channel.
        self.shelves = []  # (channel, start, until), in seconds.
        self.displayed = {}  # The latest message of each open episode, by channel.
        self.notifications = {}  # By (episode id, notification): the first unshelved message.
        self.outcomes = Counter()
        self.driver = SourceDriver(**self.build_settings())
        self.driver.now = to_timestamp(0)

    def build_settings(self):
        amps = {
            "low": 0,
            "high": 6,
            "mode_channel": "mode",
            "modes": {"SAFE": {"low": 0, "high": 1}},
        }
        return {
            "detector": "limits",
            "training": {"first_after": "30d"},
            "group_within": f"{GROUP_WITHIN_SECONDS}s",
            "channels": {
                "volts": {"limits": {"low": self.volts_low, "high": 32}},
                "amps": {"limits": amps},
            },
        }

    def get_limits(self, channel):
        return (self.volts_low, 32) if channel == "volts" else (0, 1 if self.mode == "SAFE" else 6)

    def is_violating(self, channel):
        low, high = self.get_limits(channel)
        return not low <= self.values[channel] <= high

    def send_packet(self, gap_seconds=STEP_SECONDS):
        self.check_messages(self.driver.advance_wall_clock(gap_seconds))
        self.seconds += gap_seconds
        for channel in VALUES:
            self.normal_sample_counts[channel] += 1
        rows = [(self.seconds, name, float(value)) for name, value in self.values.items()]
        return self.driver.send((self.seconds, "mode", self.mode), *rows)

    def run_step(self):
        choose = self.random.choice
        channel = choose(list(VALUES))
        episode = self.displayed.get(channel)
        match choose(
            ["value"] * 4
            + ["acknowledge"] * 2
            + ["normal", "gap", "mode", "shelve", "window", "reload", "restart"]
        ):
            case "value":
                self.values[channel] = choose(VALUES[channel])
                self.check_step(self.send_packet())
            case "normal":
                self.values[channel] = NORMAL_VALUES[channel]
                for _ in range(choose([3, 20, 65])):
                    self.check_step(self.send_packet())
            case "gap":
                self.check_step(self.send_packet(choose([600, 3 * HOUR])))
            case "mode":
                self.mode = choose(["SAFE", "SCIENCE"])
                self.check_step(self.send_packet())
            case "acknowledge" if episode:
                self.check_step(self.driver.acknowledge(episode))
            case "shelve" if episode:
                self.check_step(self.add_shelf(channel, 0, episode_id=episode.episode_id))
            case "window":
                self.check_step(self.add_shelf(channel, choose([0, 150]), channels=(channel,)))
            case "reload":
                self.volts_low = choose([23, 24, 26])
                self.check_step(self.driver.restart_source(**self.build_settings()))
            case "restart":
                assert not self.driver.restart_source()

    def add_shelf(self, channel, delay_seconds, **target):
        start = self.seconds + delay_seconds
        until = start + self.random.choice([90, 600])
        self.shelves.append((channel, start, until))
        interval = {"start": to_timestamp(start), "until": to_timestamp(until)}
        return self.driver.apply_action(
            Shelve, shelf_id=f"s{len(self.shelves)}", **interval, **target
        )

    def check_step(self, messages):
        self.check_messages(messages)
        for channel in filter(self.is_violating, VALUES):
            self.violated_at[channel], self.normal_sample_counts[channel] = self.seconds, 0
        for channel in VALUES:
            if self.is_violating(channel):
                self.check_violation_is_reported(channel)
            elif self.normal_sample_counts[channel] > MAX_RETURN_DELAY_SECONDS / STEP_SECONDS + 3:
                assert channel not in self.displayed or not self.displayed[channel].in_alarm

    def check_messages(self, messages):
        for message in messages:
            if message.change != "limit":
                continue
            channel, previous = message.channel, self.displayed.get(message.channel)
            assert previous is None or previous.episode_id == message.episode_id
            self.displayed[channel] = message
            if not message.shelved:
                self.notifications.setdefault((message.episode_id, message.notification), message)
            if previous and previous.acknowledged and message.in_alarm > previous.in_alarm:
                assert (message.notification, message.acknowledged) == (
                    previous.notification + 1,
                    False,
                )
                self.outcomes["acknowledged recurrence"] += 1
            if message.close_reason == "recovered":
                # The sample that completes the quiet time may itself open the next episode.
                assert self.normal_sample_counts[channel] > 1
                assert self.seconds - self.violated_at[channel] >= GROUP_WITHIN_SECONDS
                self.outcomes["recovered"] += 1
            if message.state == "closed":
                del self.displayed[channel]

    def check_violation_is_reported(self, channel):
        episode, value = self.displayed[channel], self.values[channel]
        assert episode.in_alarm
        now = (self.driver.now - to_timestamp(0)) / SECOND
        if any(name == channel and start <= now < until for name, start, until in self.shelves):
            self.outcomes["shelved violation"] += 1
            return
        assert not episode.shelved
        assert (episode.episode_id, episode.notification) in self.notifications
        # Some notified reading of this episode, on the same side, is not materially better.
        low, high = self.get_limits(channel)
        magnitudes = [
            message.value - message.expected_high
            if value > high
            else message.expected_low - message.value
            for message in self.notifications.values()
            if message.episode_id == episode.episode_id
        ]
        assert max(magnitudes) > 0
        assert max(value - high, low - value) <= 2 * max(magnitudes) + (high - low) / 10


@pytest.mark.parametrize("seed", [*range(6), 18])
def test_no_violation_is_unreported_and_no_recovery_is_contradicted(seed):
    model = AlarmModel(seed)
    for _ in range(10):
        model.check_step(model.send_packet())
    for _ in range(250):
        model.run_step()
    assert model.outcomes.keys() == {"acknowledged recurrence", "recovered", "shelved violation"}
