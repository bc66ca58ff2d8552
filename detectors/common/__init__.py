"""Helpers that several detectors share."""
