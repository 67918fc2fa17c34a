"""Running kernels on this machine's processor."""
