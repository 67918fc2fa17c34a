"""Addresses, channels, credentials and limits, which every end of the protocol shares."""
