"""Describing the hardware that a module is compiled for."""
