"""Channels, and the client's side of a lease.

The names in `__init__.pyi` are imported on first use, so the tracker loads no NumPy and a worker no gRPC.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
