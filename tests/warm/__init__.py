"""A Python that starts with torch already imported, for tests that start processes.

A new interpreter spends seconds importing torch and what Lightning brings along. Run `python()` in place of
`sys.executable`, and the program runs in a fork of a server that has imported those once. So do the ranks that it
starts in turn, by any launcher. Lightning and this package are still imported anew, in the program's own environment.

The process that the caller sees is a small client. It hands over its arguments, folder, environment and open files,
passes signals on, and ends as the program does. Use `sys.executable` to test how Python starts or shuts down, a tree of
process ids, or ranks with different hash seeds.
"""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_EXECUTABLE = "TEST_WARM_PYTHON"
_HERE = Path(__file__).parent


def python():
    return os.environ.get(_EXECUTABLE, sys.executable)


@contextmanager
def serving():
    """Provides `python()` to this process and those that it starts. The server imports nothing until it is used."""
    if sys.platform != "linux":  # Elsewhere it is not safe to fork after those imports.
        yield
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, executable = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen()
        client = shlex.join([sys.executable, "-IS", str(_HERE / "client.py"), address])
        executable.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        executable.chmod(0o700)
        command = [sys.executable, "-m", "tests.warm.server", str(listener.fileno()), executable]
        # The server ends when its input closes, should this process be killed.
        server = subprocess.Popen(
            command,
            cwd=_HERE.parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
        listener.close()
        os.environ[_EXECUTABLE] = str(executable)
        try:
            yield
        finally:
            del os.environ[_EXECUTABLE]
            server.kill()
            server.communicate()
