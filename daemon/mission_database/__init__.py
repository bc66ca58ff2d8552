"""Imports a mission database: channel settings and packet definitions. Imports no NumPy."""
