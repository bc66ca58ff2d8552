"""Detectors that score a group of channels jointly."""
