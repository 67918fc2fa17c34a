"""Which of the user's modules extend the compiler, so that builder processes can import them too."""

_PACKAGE = __name__.partition(".")[0]
_modules: dict[str, None] = {}


def note_extension(module: str) -> None:
    if module.partition(".")[0] != _PACKAGE:
        _modules[module] = None


def extension_modules() -> list[str]:
    return list(_modules)
