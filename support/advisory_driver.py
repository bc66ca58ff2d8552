"""Drives a source's advisories alone, which is much cheaper than a whole `Source`."""

from collections import Counter

from midwatch.engine.advisories.tracker import AdvisoryState, AdvisoryTracker
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.storage.envelope import pack, unpack
from midwatch.engine.telemetry.channels import REJECTED, Channels, ChannelTable


class AdvisoryDriver:
    def __init__(self, name="craft", **settings):
        self.name, self.settings = name, EngineSettings.model_validate(settings)
        self.channels = Channels(self.settings, ChannelTable())
        self.state, self.messages = AdvisoryState(), []
        self.restart_tracker()

    def restart_tracker(self):
        self.state = unpack("test", pack("test", self.state), AdvisoryState)
        self.tracker = AdvisoryTracker(self.name, self.settings.design, self.channels, self.state)

    def feed_samples(self, samples):
        batch = self.channels.encode(samples, 0, Counter())
        self.tracker.add_samples(batch.select_samples(batch.column != REJECTED))
        return self.collect_messages()

    def apply_action(self, action_type, message):
        self.tracker.apply_action(action_type(who="ana", at=0, advisory_id=message.advisory_id))
        return self.collect_messages()

    def collect_messages(self):
        messages = self.tracker.drain_messages()
        self.messages += messages
        return messages
