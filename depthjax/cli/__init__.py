"""The `depthjax` command."""

import atexit
import gc
import logging
import signal
import sys
import threading
from collections.abc import Sequence

from tqdm import tqdm

from depthjax.cli.arguments import parse
from depthjax.errors import MISTAKES


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if unraisable.exc_type is KeyboardInterrupt:
        # Python drops a Ctrl-C that arrives in JAX's garbage-collection callback. It is sent again once that is over.
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
    # When a checkpoint's read or write fails, each of its other transfers would print a traceback as it is dropped.
    elif str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, and 2 after one message for a user's mistake."""
    args = parse(argv)
    log = logging.getLogger("depthjax")
    log.handlers, log.propagate = [_AboveProgressBars()], False
    log.setLevel(logging.INFO)
    sys.unraisablehook = _on_unraisable
    # Importing and tracing make objects that stay, and each full collection would go through all of them again.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)  # So would the collections at exit.
    try:
        from absl import logging as absl_logging

        from depthjax.cli import commands  # Only now, so that --help does not wait for JAX.

        # Orbax and its tasks log a traceback for each failure that it then raises, and that is reported below.
        absl_logging.set_verbosity(absl_logging.FATAL)
        logging.getLogger("asyncio").setLevel(logging.CRITICAL)

        return getattr(commands, f"run_{args.command}")(args) or 0
    except MISTAKES as error:
        print(f"depthjax: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
