"""Which schedules to try: a space made by rules, an estimate that ranks it, and a search."""

from .search import Search

__all__ = ["Search"]
