"""The daemon's settings schema."""
