"""The command line. Nothing here imports a model, Arrow or numpy before a command needs it."""

import gc
import os
import sys
import threading
from contextlib import suppress

_OBJECTS_AT_START, _START_SECONDS = 500_000, 4.0


def main() -> None:
    _put_off_collection()
    # Or the Hub's library makes one more request at each start, to report what is calling it.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from vlmbatch.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = 130
    for stream in (sys.stdout, sys.stderr):
        try:
            with suppress(AttributeError):  # closed from the start
                stream.flush()
        except OSError:  # the reader has gone, which Python would complain of as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if code > 128:
        os._exit(code)  # all is saved, and a download or a decode in flight is not worth waiting for
    gc.freeze()  # or Python would spend a tenth of a short run on collecting its modules
    sys.exit(code)


def _put_off_collection() -> None:
    """Imports make many objects and no garbage. Searching them would take a tenth of a short run."""
    timer = threading.Timer(_START_SECONDS, gc.set_threshold, gc.get_threshold())
    timer.daemon = True
    gc.set_threshold(_OBJECTS_AT_START)
    timer.start()
