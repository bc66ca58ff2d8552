"""Samples: admission, time ordering and gridding."""
