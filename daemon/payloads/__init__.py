"""Decoding of MQTT messages into samples, with one module for each payload format."""
