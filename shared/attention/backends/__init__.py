"""One file per attention mode. Each has `load(device) -> Backend`, and is imported only when chosen."""
