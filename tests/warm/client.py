"""Stands in for `python`: `client.py SOCKET ARGUMENTS...` has the server run the program, and ends as that does."""

import os
import pickle
import signal
import socket
import sys
from contextlib import suppress


def inherited_files():
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own file is closed again.
            if os.get_inheritable(number):
                yield number


def main(address, *given):
    arguments = list(given)
    while arguments[:1] in (["-u"], ["-B"]):  # Launchers add these.
        del arguments[0]
    is_plain = arguments and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
    if not is_plain or "multiprocessing.resource_tracker" in str(arguments):  # It needs no torch, and outlives tests.
        os.execv(sys.executable, [sys.executable, *given])

    files = list(inherited_files())
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"."], files)
    server.sendall(pickle.dumps((arguments, os.getcwd(), dict(os.environ), files, os.getpgrp())))
    server.recv(1)  # The program has started.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    for file in set(files) - {2}:  # The other end of a pipe must see when the program closes it.
        os.close(file)

    status = -signal.SIGKILL
    with suppress(ConnectionResetError):
        status = int(server.recv(16) or status)
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
