"""Advisories: slow changes, for the daily review. They are separate from episodes."""
