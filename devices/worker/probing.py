"""A process that opens the hardware once and exits, so that its agent never has to load a backend.

If the hardware cannot be opened, it prints the error's class and message as JSON.
"""

import json
import sys

from ...runtime.errors import Error
from ...runtime.processes import die_with_parent
from ..backends.backend import backend_class
from ..settings import Hardware

if __name__ == "__main__":
    die_with_parent()
    hardware = Hardware(**json.loads(sys.argv[1]))
    try:
        backend_class(hardware)(**hardware.options)
    except Error as error:
        print(json.dumps([type(error).__name__, str(error)]))
