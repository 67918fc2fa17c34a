"""Which schedules to try: a space made by rules, an estimate that ranks it, and a search."""

from .ranges import first_choice
from .search import Search

__all__ = ["Search", "first_choice"]
