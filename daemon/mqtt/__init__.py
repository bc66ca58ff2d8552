"""The MQTT session and the publisher."""
