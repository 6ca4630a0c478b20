"""Keeps native code's progress messages off the terminal."""

import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Iterator

_STDERR = 2
_LOCK = threading.RLock()  # Overlapping redirections would restore each other's target.


@functools.cache
def _guard_forks() -> None:
    """Makes a fork wait for `quiet` to end.

    A child that was forked meanwhile would keep its standard error discarded, and the lock held.
    """
    if sys.platform != "win32":
        release = _LOCK.release
        os.register_at_fork(before=_LOCK.acquire, after_in_parent=release, after_in_child=release)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Discards standard error, to which the converter and LiteRT write whatever the log level.

    Nothing is lost: both put their errors into the exceptions that they raise.
    """
    _guard_forks()
    with _LOCK, contextlib.ExitStack() as stack:
        # absl's logger is turned off, because in a notebook its lines bypass the file descriptor.
        # The root logger gets a placeholder, or absl would give it a handler that stays.
        absl, placeholder = logging.getLogger("absl"), logging.NullHandler()
        stack.callback(setattr, absl, "disabled", absl.disabled)
        stack.callback(logging.root.removeHandler, placeholder)
        absl.disabled = True
        logging.root.addHandler(placeholder)
        with contextlib.suppress(OSError, AttributeError):  # A process may have no standard error.
            sys.stderr.flush()
            original = os.dup(_STDERR)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, _STDERR)
            stack.callback(sys.stderr.flush)
            sink = os.open(os.devnull, os.O_WRONLY)
            os.dup2(sink, _STDERR)
            os.close(sink)
        yield
