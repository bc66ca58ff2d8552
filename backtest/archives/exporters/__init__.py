"""The table layouts of particular programs, converted to tables with known column roles."""
