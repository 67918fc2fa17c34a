"""A process with this folder on its PYTHONPATH finds the test double where it looks for NVIDIA's driver."""

import ctypes

import libcuda

ctypes.CDLL = libcuda.loader()
