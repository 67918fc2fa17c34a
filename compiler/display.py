"""Highlighted output for whatever prints as Python-like text."""

from typing import Any


class Code:
    """`str()` is plain text. Jupyter, `rich.print` and `show` highlight it."""

    def __repr__(self) -> str:
        return str(self)

    def show(self) -> None:
        """Print the text, in colour if the output is a terminal."""
        from rich.console import Console

        Console().print(self, soft_wrap=True)

    def __rich__(self) -> Any:
        from rich.syntax import Syntax

        text = Syntax("", "python", theme="ansi_dark").highlight(str(self))
        text.rstrip()
        return text

    def _repr_html_(self) -> str:
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import PythonLexer

        return str(highlight(str(self), PythonLexer(), HtmlFormatter(noclasses=True, nobackground=True)))
