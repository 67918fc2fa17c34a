"""The agent that offers a device to a tracker, and the workers that run kernels on it.

agent/      speaks gRPC, holds the credentials and the blob cache, and never runs uploaded code
worker/     the fork server, which has NumPy and LLVM loaded and no gRPC, and the workers that it forks.
            A worker serves one lease: it checks and times kernels.
backends/   how a worker reaches the hardware: this machine's CPU, a GPU, or a bare board

The agent imports neither worker/ nor backends/, and they never import the agent. What both sides need lies in
the files beside this one.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
