"""Modules as object files and shared libraries, for C programs."""
