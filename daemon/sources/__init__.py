"""Each source's engine, driven by the journal and checkpointed."""
