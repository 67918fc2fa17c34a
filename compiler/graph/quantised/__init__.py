"""Keeping small weights small, and multiplying quantised tensors as integers."""
