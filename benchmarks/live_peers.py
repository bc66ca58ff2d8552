"""Baseline MQTT clients that a user might write instead of the daemon. See `live_intake`.

Like the daemon, each responds to a message on `telemetry/marker/...` with one on `alerts/episodes`.
"""

import json
import select
import sqlite3
import sys
from collections import defaultdict

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from midwatch.daemon.mqtt.connection import RECEIVE_WINDOW


def connect_client(port: int, manual_ack: bool) -> Client:
    client = Client(CallbackAPIVersion.VERSION2, "peer", protocol=MQTTv5, manual_ack=manual_ack)
    properties = Properties(PacketTypes.CONNECT)
    properties.ReceiveMaximum = RECEIVE_WINDOW
    client.connect("127.0.0.1", port, 3600, properties=properties)
    client.on_subscribe = lambda *arguments: print("subscribed", flush=True)
    client.subscribe("telemetry/#", 1)
    return client


def run_empty_callback(port: int, directory: str) -> None:
    client = connect_client(port, manual_ack=False)
    client.on_message = lambda client, userdata, message: (
        message.topic.startswith("telemetry/marker") and client.publish("alerts/episodes", "{}")
    )
    client.loop_forever()


def run_river_and_sqlite(port: int, directory: str) -> None:
    from river.anomaly import GaussianScorer

    database = sqlite3.connect(f"{directory}/peer.sqlite")
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE samples (time REAL, channel TEXT, value REAL,"
        " PRIMARY KEY (time, channel)) WITHOUT ROWID"  # The key deduplicates redeliveries.
    )
    scorers: dict[str, GaussianScorer] = defaultdict(GaussianScorer)
    client, batch = connect_client(port, manual_ack=True), []
    # paho's message objects are large; retaining a batch of them would slow garbage collection.
    client.on_message = lambda client, userdata, message: batch.append(
        (message.mid, message.topic, message.payload)
    )
    while select.select([client.socket()], [], []):
        while len(batch) < 1000 and select.select([client.socket()], [], [], 0)[0]:
            client.loop_read()
        rows, anomaly_count = [], 0
        for _, topic, payload in batch:
            packet = json.loads(payload)
            time = packet["time"]
            values = packet.get("values") or {topic: packet["value"]}
            for channel, value in values.items():
                scorer = scorers[channel]
                anomaly_count += scorer.score_one(None, value) > 0.999999
                scorer.learn_one(None, value)
                rows.append((time, channel, value))
        with database:
            database.executemany("INSERT OR IGNORE INTO samples VALUES (?, ?, ?)", rows)
        for message_id, _, _ in batch:
            client.ack(message_id, 1)
        if batch and batch[-1][1].startswith("telemetry/marker"):
            client.publish("alerts/episodes", json.dumps({"anomaly_count": anomaly_count}))
        batch.clear()


if __name__ == "__main__":
    {"empty": run_empty_callback, "river": run_river_and_sqlite}[sys.argv[1]](
        int(sys.argv[2]), sys.argv[3]
    )
