"""Turns a workload and its schedule into a module."""
