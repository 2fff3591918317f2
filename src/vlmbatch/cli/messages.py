"""Everything but results goes to stderr, as plain lines."""

import logging
import sys
import warnings

from vlmbatch.results.terminal import printable


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message)


class _Stderr(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A run outlives its terminal or its log's reader."""


def send_log_to_stderr() -> None:
    handler = _Stderr(sys.stderr)
    handler.setFormatter(_Lines())
    log = logging.getLogger("vlmbatch")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # such as damaged EXIF, which names no file
