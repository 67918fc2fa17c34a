"""Showing text that came from a file or from another machine."""


def escaped(text: str) -> str:
    """The text on one line, with control characters spelt out so that no terminal obeys them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
