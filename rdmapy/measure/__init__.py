"""What `ping` and `bench` share: their two ends of a connection, and the statistics of times."""
