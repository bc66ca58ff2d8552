"""Configured checks, which need no model."""
