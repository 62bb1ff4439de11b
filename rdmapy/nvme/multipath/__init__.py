"""Several controllers of one subsystem, used as one."""
