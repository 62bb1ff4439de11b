"""What every layer stands on. None of it needs a device or the extension."""
