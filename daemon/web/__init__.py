"""The HTTP server: metrics, health check, API and operator page."""
