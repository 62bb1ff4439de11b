"""The pytest plugin, its fixtures and the write guard."""
