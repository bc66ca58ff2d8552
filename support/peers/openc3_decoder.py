"""Decodes with OpenC3's Python packet parser and accessors, in their own environment.

python openc3_decoder.py DEFINITION_FILE... reads a JSON list of [topic, payload] from standard
input, and writes a list of each packet's converted item values.
"""

import json
import sys

from openc3.packets.packet_config import PacketConfig


def main():
    config = PacketConfig()
    for path in sys.argv[1:]:
        config.process_file(path, "MIDWATCH")
    assert not config.warnings, config.warnings
    packets = {packet.meta["TOPIC"][0]: packet for packet in config.telemetry["MIDWATCH"].values()}
    results = []
    for topic, payload in json.load(sys.stdin):
        packet = packets[topic].clone()
        packet.buffer = payload.encode()
        items = [item for item in packet.sorted_items if item.data_type != "DERIVED"]
        results.append({item.name.lower(): packet.read(item.name) for item in items})
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
