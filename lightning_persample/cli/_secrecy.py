"""Running a trial so that nothing of it reaches the console or a lasting file."""

import itertools
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

_REMOVE_AT_END_OF_INPUT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that only this user can read. A helper process removes it even if this one is killed."""
    folder = tempfile.mkdtemp(prefix="lightning-persample-")
    command = [sys.executable, "-I", "-S", "-c", _REMOVE_AT_END_OF_INPUT, folder]
    helper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        helper.kill()
        helper.communicate()


@contextmanager
def silenced(activity: str) -> Iterator[None]:
    """Drop all output, that of child processes too. A terminal shows `activity` with a spinner, and keeps no trace."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            stack.enter_context(_spinning(activity))
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        for descriptor in 1, 2:
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        for stream in sys.stdout, sys.stderr:
            stack.callback(stream.flush)
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


@contextmanager
def _spinning(activity: str) -> Iterator[None]:
    terminal, done = os.dup(2), threading.Event()

    def spin() -> None:
        for mark in itertools.cycle("|/-\\"):
            if done.wait(0.2):
                break
            os.write(terminal, f"\r{activity} {mark}".encode())
        os.write(terminal, f"\r{' ' * (len(activity) + 2)}\r".encode())
        os.close(terminal)

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
