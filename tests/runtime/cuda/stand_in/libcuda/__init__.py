"""A test double for NVIDIA's driver. It is not a GPU: see driver.py."""

import ctypes
import importlib


def loader(real=ctypes.CDLL):
    """What to put in the place of `ctypes.CDLL`, so that the double is found and not the driver."""

    class Loader(real):
        def __new__(cls, name, *arguments, **options):
            if name == "libcuda.so.1":
                return importlib.import_module("libcuda.driver").load()
            return super().__new__(cls)

    return Loader
