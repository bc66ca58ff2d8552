"""CCSDS space packets (CCSDS 133.0-B), decoded by the mission database."""
