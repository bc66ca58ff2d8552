"""Process-wide services: logging, wakeups, problems and systemd notifications."""
