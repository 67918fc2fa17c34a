"""Finds a fast schedule by building and measuring candidates."""
