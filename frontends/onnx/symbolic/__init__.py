"""Arithmetic on shapes whose extents are run-time sizes."""
