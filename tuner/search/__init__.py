"""Which schedules to try: a space made by rules, an estimate that ranks it, and a search."""

from .search import Search, first_choice

__all__ = ["Search", "first_choice"]
