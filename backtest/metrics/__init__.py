"""Metrics that compare alarms with labels: detection counts and the ESA-ADB benchmark metrics."""
