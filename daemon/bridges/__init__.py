"""Delivery of episode messages to external systems: one module per bridge type."""
