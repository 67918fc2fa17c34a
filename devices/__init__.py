"""The agent that offers a device to a tracker, and the workers that run kernels on it.

agent      speaks gRPC, holds the credentials and the blob cache, and never runs uploaded code
fork_server    a process with NumPy and LLVM loaded, and no gRPC, that forks workers
worker     serves one lease: checks and times kernels, on the hardware behind a `Backend`
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
