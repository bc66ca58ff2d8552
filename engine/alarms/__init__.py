"""Turns detector scores into learned episodes."""
