"""Decides who gets which device, and relays their sessions."""
