"""The file of `kernelfarm tracker --log`."""

import logging
import logging.handlers
import sys
from contextlib import suppress
from pathlib import Path

from ..runtime.errors import ArgumentError

log = logging.getLogger(__name__)


class LogFile(logging.handlers.WatchedFileHandler):
    """A log that may be rotated, and whose failure ends no lease: its lines then go to standard error."""

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path.expanduser())
        except OSError as error:
            raise ArgumentError(f"cannot write the log {path}: {error.strerror}.") from None
        self._is_failing = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self.stream:
                self.reopenIfNeeded()
            self.stream = self.stream or self._open()
            print(self.format(record), file=self.stream, flush=True)
        except OSError as error:
            self._divert(record, error)
        else:
            if self._is_failing:
                log.info("the log %s is being written again", self.baseFilename)
            self._is_failing = False

    def _divert(self, record: logging.LogRecord, error: OSError) -> None:
        if not self._is_failing:
            message = (
                "cannot write the log %s: %s. Leases go on, and are logged here until it can be written."
            )
            log.warning(message, self.baseFilename, error.strerror)
        self._is_failing = True
        broken, self.stream = self.stream, None
        with suppress(OSError):
            if broken:
                broken.close()
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)
