"""Compiling for processors: tails, prefetches, register tiles and the thread pool's tasks."""
