"""Alarm thresholds, estimated from scores."""
