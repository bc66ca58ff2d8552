"""Thin commands that wire the other packages together."""
