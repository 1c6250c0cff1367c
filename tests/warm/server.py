"""Imports torch once, and forks for each client.

Run as `-m tests.warm.server LISTENING_FILE_NUMBER CLIENT_EXECUTABLE`.
"""

import atexit
import fcntl
import gc
import importlib
import multiprocessing
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import suppress

from tests import heap

# Not Lightning, which reads its rank from the environment on import, nor W&B, which makes its temporary folder then.
PRELOADED = """
    torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.run torchmetrics
    dp_accounting matplotlib.backends.backend_agg pytest sklearn.datasets
""".split()


def serve(listener):
    """Returns a client's request in each process that is to run one, and never in the server itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([sys.stdin, listener], [], [])[0] == [listener]:
        preload()
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                return start(client)
    os._exit(0)


def preload():
    if "torch" not in sys.modules:
        gc.disable()
        for name in PRELOADED:
            importlib.import_module(name)
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def start(client):
    """Forks the program, in which it returns. This process stays behind, to signal it and to report its end."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    files = socket.recv_fds(client, 1, 250)[1]
    with client.makefile("rb") as stream:
        request = pickle.load(stream)
    if not (program := os.fork()):
        return files, *request

    def pass_signals_on():
        with suppress(OSError):
            while number := client.recv(1):
                os.kill(program, number[0])
        with suppress(OSError):
            os.kill(program, signal.SIGKILL)  # as the client was

    try:
        for file in files:
            os.close(file)
        threading.Thread(target=pass_signals_on, daemon=True).start()
        with suppress(OSError):
            client.send(b".")
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(0)


def take_over(files, folder, environment, numbers, group):
    """Makes this fork like a new process in the client's place."""
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers + files) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    with suppress(PermissionError):  # The client has a session of its own.
        os.setpgid(0, group)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir, multiprocessing.process.ORIGINAL_DIR = None, folder
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def run(first, *rest):
    if first == "-c":
        sys.path.insert(0, "")
        sys.argv = [first, *rest[1:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.path.insert(0, os.getcwd())
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        sys.argv = [first, *rest]
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def leave():
    """The last exit handler. Taking torch's modules apart after it would take most of a second."""
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    status = 1
    atexit.register(leave)
    del sys.path[0], sys.modules["tests"], sys.modules["tests.warm"], sys.modules["tests.heap"]
    files, arguments, *place = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(files, *place)
    heap.keep_freed_memory()
    sys.executable = sys.argv[2]
    multiprocessing.set_executable(sys.executable)
    try:
        run(*arguments)
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
