"""The engine's settings schema and the YAML loader."""
