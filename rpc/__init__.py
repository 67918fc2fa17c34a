"""Channels, and the client's side of a lease."""
