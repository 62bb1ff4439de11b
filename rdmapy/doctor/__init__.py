"""What `rdmapy devices` and `rdmapy doctor` find out. Nothing here changes the host."""
