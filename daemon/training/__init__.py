"""Model training in a worker process."""
