"""The engine of `rdmapy bench`: timed reads and writes of memory that a server lends."""
