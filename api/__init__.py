"""A distributed build-and-measure farm for tensor kernels.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so a worker process
loads only the parts that it needs.
"""

import lazy_loader

from . import _hosts, _moved

__version__ = "0.1.0"

_hosts.refuse_windows()
_moved.keep_old_paths()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
