"""Which of the user's modules extend the compiler, so that builder processes can import them too."""

import inspect

_PACKAGE = __name__.partition(".")[0]
_modules: dict[str, None] = {}


def note_extension() -> None:
    """Note the module whose top level is running: importing that one again repeats the registration.

    Importing the module that merely defines a pass or an instruction might not register it.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "__main__") if frame else "__main__"
    if module.partition(".")[0] != _PACKAGE:
        _modules[module] = None


def extension_modules() -> list[str]:
    return list(_modules)
