"""Detectors, thresholds and the mission profile: arrays in, arrays out."""
