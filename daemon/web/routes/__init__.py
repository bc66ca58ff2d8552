"""The routes under `/api`, one module for each resource.

A POST request returns once its change is on disk.
"""
