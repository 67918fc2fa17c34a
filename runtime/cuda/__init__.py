"""NVIDIA GPUs: describing one, assembling code for it, and running that code through its driver."""
