"""The state directory: journal, checkpoints, outbox, history and models."""
