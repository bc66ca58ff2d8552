"""Everything that runs on archives instead of live telemetry."""
