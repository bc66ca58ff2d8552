"""Reads XTCE 1.1 and 1.2 (CCSDS 660.0-B)."""
