"""From samples to episodes, with no I/O and no clock. Live and replay both drive it."""
