"""Random faults, gaps, acknowledgements and restarts on a persistent limit and a learned channel.

The reference knows only the samples and the published messages.
"""

import random

import numpy as np
import pytest

from support.source_driver import DAY, HOUR, SourceDriver, make_orbit_signal, make_table

STEP_SECONDS = 120
PERSISTENCE_ROWS = 5
GROUP_WITHIN_ROWS = 6 * HOUR // STEP_SECONDS
MIN_QUIET_ROWS = GROUP_WITHIN_ROWS - 3 * 15  # A gap counts as up to 15 quiet rows.
CHANNELS = {
    "amps": {
        "role": "excluded",
        "limits": {"high": 6, "persistence": f"{PERSISTENCE_ROWS * STEP_SECONDS}s"},
    }
}


class FaultModel:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.driver = SourceDriver(detector="novelty", channels=CHANNELS)
        self.seconds = 0
        self.normal_row_counts = {"amps": 0, "volts": 0}
        self.recovered_channels = set()
        self.send_rows(2 * DAY // STEP_SECONDS, amps=1, volts_offset=0)

    def send_rows(self, row_count, amps, volts_offset):
        seconds = self.seconds + STEP_SECONDS * np.arange(row_count)
        self.seconds += STEP_SECONDS * row_count
        volts = make_orbit_signal(seconds, seed=self.seconds) + volts_offset
        messages = self.driver.feed_samples(make_table(seconds, amps=amps, volts=volts))
        for channel, is_faulty in (("amps", amps > 6), ("volts", volts_offset != 0)):
            count = self.normal_row_counts[channel]
            self.normal_row_counts[channel] = 0 if is_faulty else count + row_count
        for message in messages:
            if message.close_reason == "recovered":
                assert self.normal_row_counts[message.channel] >= MIN_QUIET_ROWS
                self.recovered_channels.add(message.channel)
        return messages

    def list_alarms(self, channel):
        episodes = self.driver.episodes
        return [episode for episode in episodes if episode.channel == channel and episode.in_alarm]

    def run_step(self):
        choose = self.random.choice
        match choose(["blip", "violation", "shift", "quiet", "quiet", "gap", "ack", "restart"]):
            case "blip":
                self.send_rows(4 * PERSISTENCE_ROWS, amps=1, volts_offset=0)
                was_open = any(episode.channel == "amps" for episode in self.list_open())
                messages = self.send_rows(choose([1, 3]), amps=9, volts_offset=0)
                assert was_open or not any(message.channel == "amps" for message in messages)
                if not was_open:
                    self.send_rows(PERSISTENCE_ROWS, amps=1, volts_offset=0)
            case "violation":
                self.send_rows(choose([PERSISTENCE_ROWS + 2, 400]), choose([7, 50]), 0)
                assert len(self.list_alarms("amps")) == 1
            case "shift":
                self.send_rows(choose([8, 60, 400]), amps=1, volts_offset=choose([-20, 30, 90]))
                assert self.list_alarms("volts")
            case "quiet":
                self.send_rows(choose([20, 400]), amps=1, volts_offset=0)
            case "gap":
                self.seconds += choose([1, 8]) * 5400
                self.send_rows(20, amps=1, volts_offset=0)
            case "ack" if episodes := self.list_open():
                self.driver.acknowledge(choose(episodes))
            case "restart":
                assert not self.driver.restart_source()

    def list_open(self):
        return self.driver.source.list_open_episodes()


@pytest.mark.parametrize("seed", range(6))
def test_no_fault_is_unreported_and_no_recovery_is_contradicted(seed):
    model = FaultModel(seed)
    for _ in range(40):
        model.run_step()
    model.send_rows(2 * DAY // STEP_SECONDS, amps=1, volts_offset=0)
    assert not model.list_alarms("amps") + model.list_alarms("volts")
    assert model.recovered_channels == {"amps", "volts"}
