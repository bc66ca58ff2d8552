"""Detectors that score each channel separately."""
