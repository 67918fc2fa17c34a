"""Tuning a whole model: its distinct kernels are the tasks, and the model itself is checked and timed."""
