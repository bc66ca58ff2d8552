"""Posts each episode message to a URL."""

from urllib.parse import quote

from midwatch.daemon.bridges.http import HttpBridge
from midwatch.daemon.mqtt.messages import encode_message
from midwatch.engine.message import EpisodeMessage


class Webhook(HttpBridge):
    def send(self, message: EpisodeMessage) -> None:
        if self.matches_filters(message):
            encoded = encode_message(message, cloudevents=self.settings.cloudevents)
            headers = {
                "Content-Type": encoded.content_type,
                "Idempotency-Key": quote(message.message_id),
            }
            self.post_request(self.settings.url, encoded.payload, headers)
