"""A compiled module: its manifest, its file, and the checks on a call."""
