"""Learned scoring: the queue, the streams, training jobs and model activation."""
