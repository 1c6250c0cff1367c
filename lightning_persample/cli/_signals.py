"""Ending on SIGTERM with a status that tells a scheduler that the job was stopped."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TERMINATED = 128 + signal.SIGTERM
INTERRUPTED = 128 + signal.SIGINT

_received = False


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM unwind the code inside, so that it writes its results before the process ends."""
    global _received
    if threading.current_thread() is not threading.main_thread():  # only that thread gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, _handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        received, _received = _received, False
        if received:  # The exit can strike any line, and code that cleans up after it may raise an error of its own.
            sys.exit(TERMINATED)


def exit_if_terminated() -> None:
    """Acts on a SIGTERM that came too late in a fit for Lightning, or whose exit a finalizer has swallowed."""
    if _received:
        sys.exit(TERMINATED)


def _handle(*_: object) -> None:
    global _received
    _received = True
    # In a fit, Lightning's handler calls this one, and stops the fit itself between two batches.
    if signal.getsignal(signal.SIGTERM) is _handle:
        sys.exit(TERMINATED)
