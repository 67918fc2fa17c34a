"""Rewrites that keep a graph's outputs, up to rounding. partition.py has their order."""
