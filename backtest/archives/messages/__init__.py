"""Files of messages, such as JSON Lines and line protocol, read by the live decoders."""
