"""One self-contained HTML page about a database."""

from .page import render

__all__ = ["render"]
