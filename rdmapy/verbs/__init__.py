"""The objects of libibverbs. `rdmapy` exports the public ones."""
