"""The engine of `rdmapy ping`: rping's protocol, pacing, statistics and the size sweep."""
