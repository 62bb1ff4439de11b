"""Connections by IP address, through librdmacm. `rdmapy` exports the public names."""
