"""`kernelfarm export`"""

import sys

from . import options


def command(db: options.DatabaseFile = options.DEFAULT_DATABASE) -> None:
    """Print every record as a line of JSON."""
    from ..tuner.records.database import Database

    Database(db).export(sys.stdout)
