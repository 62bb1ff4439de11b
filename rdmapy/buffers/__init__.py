"""Ways to use registered memory without registering it for each transfer."""
