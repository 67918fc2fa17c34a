"""The agent that offers a device to a tracker, and the workers that run kernels on it."""
