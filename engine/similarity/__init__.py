"""Similar-event search: when a pattern occurred before, and which other channels changed."""
