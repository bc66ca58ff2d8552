"""Slow changes in daily statistics. docs/advisories.md describes the method.

A series is one statistic of one column, and has the index `column * STATISTIC_COUNT + statistic`.
A day is a whole number of UTC days since 1970.
"""
